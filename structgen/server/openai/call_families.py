"""How each family of models spells a tool call."""

from dataclasses import replace

from structgen.engine.thinking.markers import ANALYSIS_CHANNEL
from structgen.server.openai.call_syntax import CallSyntax, Channels, Start
from structgen.server.openai.markup import Loose, any_of

_GAP = r"[ \t\r\n]{0,16}"
_ID = "[A-Za-z0-9]{9}"

HERMES = CallSyntax(
    name="Hermes",
    trigger="<tool_call>",
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
)
QWEN_XML = CallSyntax(
    name="Qwen XML",
    trigger="<tool_call>",
    before_name="<tool_call>\n<function=",
    after_name=">\n",
    after_arguments="</function>\n</tool_call>",
    separator="\n",
    style="qwen_xml",
)
# The templates of Qwen3.5 and the first Qwen3-Coder print a boolean as Python does.
QWEN_XML_PYTHON = replace(QWEN_XML, name="Qwen XML (with Python's literals)", style="qwen_xml_python")
GLM = CallSyntax(
    name="GLM",
    trigger="<tool_call>",
    before_name="<tool_call>",
    after_name="",
    after_arguments="</tool_call>",
    separator="\n",
    style="glm_xml",
)
GEMMA4 = CallSyntax(
    name="Gemma 4",
    trigger="<|tool_call>",
    before_name="<|tool_call>call:",
    after_name="",
    after_arguments="<tool_call|>",
    separator="",
    style="gemma_python",  # All but its latest templates write None.
    sorts_keys=True,
)
LFM2 = CallSyntax(
    name="LFM2",
    trigger="<|tool_call_start|>",
    before_name="",
    after_name="",
    after_arguments="",
    separator=", ",
    opening="<|tool_call_start|>[",
    closing="]<|tool_call_end|>",
    style="python",
)

# The template names the function before the channel, and OpenAI's guide after it. The <|call|> that follows the
# arguments is an end-of-sequence token.
_JSON = any_of("json", "<|constrain|>json")
HARMONY = CallSyntax(
    name="harmony",
    trigger="to=functions.",
    before_name=(any_of(Loose(" ", " ?"), "<|channel|>commentary ", "<|channel|>analysis "), "to=functions."),
    after_name=(
        any_of(("<|channel|>commentary", any_of((" ", _JSON), "")), (Loose(" ", " ?"), "<|constrain|>json"), ""),
        "<|message|>",
    ),
    after_arguments="",
    separator=None,
    spaces_freely=True,
    channels=Channels(ANALYSIS_CHANNEL.lead, "<|channel|>commentary<|message|>", ANALYSIS_CHANNEL.closer),
)

# The template writes one line with no type. Meta's guide has the type, the tag and line breaks. Without the tag, only
# the two forms on one line begin a call in free text, since a plain answer may well hold other JSON.
_LLAMA_HEAD = Loose('{"name": "', rf'\{{{_GAP}(?:"type": ?"function",{_GAP})?"name": ?"')
LLAMA3 = CallSyntax(
    name="Llama 3",
    trigger='{"name":',
    before_name=_LLAMA_HEAD,
    after_name=Loose('", "parameters": ', rf'",{_GAP}"parameters":{_GAP}'),
    after_arguments=Loose("}", rf"{_GAP}\}}"),
    separator="; ",
    spaces_freely=True,
    lead="<|python_tag|>",
    text_starts=(
        Start('{"name":', ' "'),
        Start('{"type": "function", "name":', ' "'),
        Start("<|python_tag|>", _LLAMA_HEAD),
    ),
)

MISTRAL = CallSyntax(
    name="Mistral",
    trigger="[TOOL_CALLS]",
    before_name="[TOOL_CALLS]",
    after_name=(any_of("", ("[CALL_ID]", Loose("", _ID))), "[ARGS]"),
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
    after_arguments=Loose("}", rf'(?:, "id": "{_ID}")?\}}'),
    separator=", ",
    opening="[TOOL_CALLS][",
    closing="]",
    id_length=9,
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, opening="[TOOL_CALLS] [")
PHI4_MINI = CallSyntax(
    name="Phi-4-mini",
    trigger="<|tool_call|>",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator=", ",
    opening="<|tool_call|>[",
    closing="]<|/tool_call|>",
)


def _deepseek(words: str) -> str:
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


DEEPSEEK_V3_1 = CallSyntax(
    name="DeepSeek V3.1",
    trigger=_deepseek("tool calls begin"),
    before_name=_deepseek("tool call begin"),
    after_name=_deepseek("tool sep"),
    after_arguments=_deepseek("tool call end"),
    separator="",
    opening=_deepseek("tool calls begin"),
    closing=_deepseek("tool calls end"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    name="DeepSeek V3",
    before_name=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}",
    after_name="\n```json\n",
    after_arguments=f"\n```{_deepseek('tool call end')}",
    separator="\n",
)
_DSML = "\uff5cDSML\uff5c"
DEEPSEEK_V4_1 = CallSyntax(
    name="DeepSeek V4.1",
    trigger=f"<{_DSML} calls>",
    before_name=f'<{_DSML} invoke name="',
    after_name='">\n',
    after_arguments=f"</{_DSML} invoke>\n",
    separator="",
    opening=(Loose("\n\n", r"(?:\n\n)?"), f"<{_DSML} calls>\n"),
    closing=f"</{_DSML} calls>",
    style="deepseek_v4_1_xml",
)

_QWEN = (QWEN_XML, QWEN_XML_PYTHON)
_MISTRAL = (MISTRAL_LIST, MISTRAL_SPACED_LIST, MISTRAL)
_DEEPSEEK = (DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V4_1)
# The syntaxes that each value of --tool-call-parser leaves the chat template to choose among.
BY_FLAG: dict[str, tuple[CallSyntax, ...]] = {
    "auto": (HERMES, *_MISTRAL, LLAMA3, *_QWEN, GLM, GEMMA4, HARMONY, LFM2, PHI4_MINI, *_DEEPSEEK),
    **dict.fromkeys(("hermes", "qwen", "qwen25"), (HERMES,)),
    **dict.fromkeys(("llama3", "llama3_json"), (LLAMA3,)),
    "mistral": _MISTRAL,
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), _QWEN),
    **dict.fromkeys(("glm45", "glm47"), (GLM,)),
    "gemma4": (GEMMA4,),
    "gpt-oss": (HARMONY,),
    "lfm2": (LFM2,),
    "phi4_mini": (PHI4_MINI,),
    "deepseekv3": (DEEPSEEK_V3,),
    "deepseekv31": (DEEPSEEK_V3_1,),
    "deepseekv41": (DEEPSEEK_V4_1,),
}
