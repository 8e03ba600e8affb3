"""How a reply spells its thought."""

import re
from dataclasses import dataclass, replace

_TOKEN_NAME = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True)
class Thinking:
    """A reply with a thought is `opener pad THOUGHT closer gap lead ANSWER`, and one without is `lead ANSWER`.

    The thought has begun already, or else the model may open it with its first tokens. A marker may be several tokens.
    """

    opener: str
    closer: str
    begun: bool = False
    pad: str = "\n"  # Whitespace, as is the next.
    gap: str = "\n\n"
    lead: str = ""  # The header of an answer, for a model that writes in channels. A tool call has its own.

    @property
    def token_names(self) -> tuple[str, ...]:
        """Those parts of the markers that a tokenizer may have a token for."""
        return tuple(dict.fromkeys(_TOKEN_NAME.findall(self.opener + self.closer + self.lead)))

    @property
    def closer_head(self) -> str:
        """The closer's first token."""
        found = _TOKEN_NAME.match(self.closer)
        return found[0] if found else self.closer

    def left_by(self, prompt: str, continued: str = "", *, switched_off: bool = False) -> "Thinking | None":
        """What the prompt leaves to come. `continued` is the text of the message that the reply carries on, if any.

        Only the prompt's end is read, since a user's text may hold the markers too.
        """
        ending = prompt.rstrip()
        if ending.endswith(self.opener) or continued.rfind(self.opener) > continued.rfind(self.closer):
            return replace(self, begun=True)
        if self.lead:  # Its closer ends as any turn begins, and a channel is still to be named after it.
            return None if continued or ending.endswith(self.lead) else self
        return None if continued or switched_off or ending.endswith(self.closer) else self


THINK_TAGS = Thinking("<think>", "</think>")
THINK_BRACKETS = Thinking("[THINK]", "[/THINK]", pad="", gap="")
THOUGHT_CHANNEL = Thinking("<|channel>thought", "<channel|>", gap="")
ANALYSIS_CHANNEL = Thinking(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", pad="", gap="", lead="<|channel|>final<|message|>"
)

BY_FLAG = {
    # These think even where neither they nor their templates write the opener.
    **dict.fromkeys(("deepseek-r1", "deepseek_r1", "qwen3-thinking"), replace(THINK_TAGS, begun=True)),
    **dict.fromkeys(("deepseek-v3", "glm45", "qwen3"), THINK_TAGS),
    "gemma4": THOUGHT_CHANNEL,
    **dict.fromkeys(("gpt-oss", "openai_gptoss"), ANALYSIS_CHANNEL),
    "mistral": THINK_BRACKETS,
    "none": None,
}


def markers_in(template: str) -> Thinking | None:
    """The well-known markers that a chat template's source names."""
    known = (ANALYSIS_CHANNEL, THOUGHT_CHANNEL, THINK_TAGS, THINK_BRACKETS)
    return next((one for one in known if one.opener in template or (one.closer in template and not one.lead)), None)
