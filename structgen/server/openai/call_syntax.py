"""How each family of models spells a tool call. The grammar, the reader and the prompt all follow from this."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening`, then each call with `separator` between them, then `closing`."""

    name: str
    trigger: str  # The start of the first call. In free text it commits the model to one.
    before_name: str
    after_name: str
    after_arguments: str
    separator: str
    opening: str = ""
    closing: str = ""
    lead: str = ""  # A token with which the model may start its output, or not.
    id_length: int | None = None  # The one length of call id that the template takes.
    one_call_a_turn: bool = False  # The template refuses a past turn that has several.

    def head(self, function: str) -> str:
        """A call up to its arguments."""
        return self.before_name + function + self.after_name

    def spell(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of calls, each given as its function's name and its JSON arguments."""
        spelt = (self.head(function) + arguments + self.after_arguments for function, arguments in calls)
        return self.opening + self.separator.join(spelt) + self.closing

    def with_lead_required(self) -> "CallSyntax":
        """The same syntax, where calls would otherwise look like a JSON answer."""
        return dataclasses.replace(self, trigger=self.lead, opening=self.lead, lead="") if self.lead else self


HERMES = CallSyntax(
    name="Hermes",
    trigger="<tool_call>",
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
)
LLAMA3 = CallSyntax(
    name="Llama 3",
    trigger='{"name":',
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    separator="; ",
    lead="<|python_tag|>",
    one_call_a_turn=True,
)
MISTRAL = CallSyntax(
    name="Mistral",
    trigger="[TOOL_CALLS]",
    before_name="[TOOL_CALLS]",
    after_name="[ARGS]",
    after_arguments="",
    separator="",
    id_length=9,
)
# Mistral's models before Small 3.2 write a JSON list. Those with a SentencePiece tokenizer put a space before it.
MISTRAL_LIST = CallSyntax(
    name="Mistral list",
    trigger="[TOOL_CALLS]",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator=", ",
    opening="[TOOL_CALLS][",
    closing="]",
    id_length=9,
)
MISTRAL_SPACED_LIST = dataclasses.replace(MISTRAL_LIST, opening="[TOOL_CALLS] [")

# The syntaxes that each value of --tool-call-parser leaves the chat template to choose among.
BY_FLAG: dict[str, tuple[CallSyntax, ...]] = {
    "auto": (HERMES, MISTRAL_LIST, MISTRAL_SPACED_LIST, MISTRAL, LLAMA3),
    **dict.fromkeys(("hermes", "qwen", "qwen25"), (HERMES,)),
    **dict.fromkeys(("llama3", "llama3_json"), (LLAMA3,)),
    "mistral": (MISTRAL_LIST, MISTRAL_SPACED_LIST, MISTRAL),
}
