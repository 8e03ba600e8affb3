"""Finding out how a model thinks, by rendering small conversations with its chat template."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from structgen.engine.thinking.markers import BY_FLAG, Thinking, markers_in

# Messages and template variables to a prompt, which is empty if the template refuses them. A conversation that ends
# with the assistant gets no opening of a further turn.
Render = Callable[[list[dict[str, Any]], Mapping[str, Any]], str]

_USER = {"role": "user", "content": "probe_question"}
_THOUGHT, _ANSWER = "probe_thought", "probe_answer"
_KEYS = ("reasoning_content", "reasoning", "thinking")
_REPLY = {"role": "assistant", "content": _ANSWER, **dict.fromkeys(_KEYS, _THOUGHT)}
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Habits:
    """A model's markers, and the template variables that turn its thinking on and off, where it has any."""

    markers: Thinking
    on: Mapping[str, Any]
    off: Mapping[str, Any]
    opens_itself: bool  # It always thinks, though its template leaves the opener to it.

    def understood(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Without the effort "none", unless that is the switch. Another template would refuse it, or print it."""
        is_foreign = variables.get("reasoning_effort") == "none" and "reasoning_effort" not in self.off
        return {name: value for name, value in variables.items() if not (is_foreign and name == "reasoning_effort")}

    def opened(self, prompt: str) -> str:
        """The prompt, ending inside a thought."""
        markers = self.markers
        return prompt if prompt.rstrip().endswith(markers.opener) else prompt + markers.opener + markers.pad

    def closed(self, prompt: str) -> str:
        """The prompt, ending where the answer begins. Where the model would think, it gets an empty thought."""
        markers, ending = self.markers, prompt.rstrip()
        if ending.endswith(markers.opener) or (self.opens_itself and not ending.endswith(markers.closer)):
            prompt = self.opened(prompt) + markers.pad + markers.closer + markers.gap
        return prompt if prompt.endswith(markers.lead) else prompt + markers.lead


def find_habits(render: Render, template: str, added_tokens: Container[str], parser_flag: str) -> Habits | None:
    """None for a model that does not think. A flag other than "auto" names the markers."""
    on, off = _switch(render, template)
    prompt, replay = render([_USER], on), render([_USER, _REPLY], on)
    is_named = parser_flag != "auto"
    markers = BY_FLAG[parser_flag] if is_named else markers_in(template) or _shown(replay, added_tokens)
    if markers is None:
        return None
    opener, closer = map(re.escape, (markers.opener, markers.closer))
    if pad := re.search(rf"{opener}(\s*)\Z", prompt) or re.search(rf"{opener}(\s*){_THOUGHT}", replay):
        markers = replace(markers, pad=pad[1])
    if gap := re.search(rf"{closer}(\s*){_ANSWER}", replay) or re.search(rf"{closer}(\s*)\Z", render([_USER], off)):
        markers = replace(markers, gap=gap[1])
    # A template with no switch that cuts the thought from even the latest reply was written for replies that have one.
    spelt = {"role": "assistant", "content": f"{markers.opener}{_THOUGHT}{markers.closer}{_ANSWER}"}
    kept = render([_USER, spelt], {})
    cuts = not on and _ANSWER in kept and _THOUGHT not in kept + replay
    return Habits(markers, on, off, markers.begun or cuts)


def _switch(render: Render, template: str) -> tuple[dict[str, Any], dict[str, Any]]:
    candidates: list[tuple[str, Any, Any]] = [(name, True, False) for name in _SWITCHES]
    if re.search(r"""reasoning_effort\b.*(['"])none\1""", template):  # Other templates print any effort as it comes.
        candidates.append(("reasoning_effort", "high", "none"))
    for name, on, off in candidates:
        prompts = {render([_USER], {name: value}) for value in (on, off)}
        if len(prompts) == 2 and all(prompts):
            return {name: on}, {name: off}
    return {}, {}


def _shown(replay: str, added_tokens: Container[str]) -> Thinking | None:
    """Any other pair of tokens that the template puts around a past thought, just before the answer."""
    found = re.search(rf"(<[^<>]+>)\s*{_THOUGHT}\s*(<[^<>]+>)\s*{_ANSWER}", replay)
    return Thinking(found[1], found[2]) if found and all(name in added_tokens for name in found.groups()) else None
