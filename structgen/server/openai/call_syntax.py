"""What a syntax of tool calls consists of. The grammar, the reader and the prompt all follow from this."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from structgen.server.openai.markup import Loose, Markup, any_of, flattened, usual_text
from structgen_grammars.schema.styles.spelling import spell_arguments
from structgen_grammars.schema.styles.table import STYLES


class Start(NamedTuple):
    """A way for calls to begin in free text, where the `trigger` commits the model to the `rest`."""

    trigger: str
    rest: Markup


class Channels(NamedTuple):
    """For a model whose every message has a header. It may make one remark, and then it answers or calls."""

    answer: str
    remark: str
    remark_end: str


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening`, then each call with `separator` between them, then `closing`.

    Without a `closing`, free text may also stand between calls. A separator of whitespace may be any short run of it.
    """

    name: str
    trigger: str  # The start of the first call
    before_name: Markup
    after_name: Markup
    after_arguments: Markup
    separator: str | None  # None if the output ends with its first call
    opening: Markup = ""
    closing: str = ""
    style: str = "json"  # Of the arguments
    sorts_keys: bool = False  # The model has learnt to write them in the alphabet's order, not in the schema's.
    spaces_freely: bool = False  # It has no one way to put whitespace in JSON.
    id_length: int | None = None  # The one length of call id that the template takes.
    lead: str = ""  # A token with which the model may open its calls, or not.
    text_starts: tuple[Start, ...] = ()  # Where the trigger is not the only one
    channels: Channels | None = None

    @property
    def starts(self) -> tuple[Start, ...]:
        """Each runs to the end of the opening or, if there is no closing, up to a function's name."""
        if self.text_starts:
            return self.text_starts
        parts = flattened(self.opening if self.closing else self.before_name)
        first, *rest = parts[isinstance(parts[0], Loose) :]  # Whitespace before a trigger is free text.
        return (Start(self.trigger, (usual_text(first).removeprefix(self.trigger), *rest)),)

    @property
    def any_opening(self) -> Markup:
        return (any_of("", self.lead), self.opening) if self.lead else self.opening

    def head(self, function: str) -> str:
        """A call up to its arguments."""
        return usual_text((self.before_name, function, self.after_name))

    def spell(self, calls: Iterable[tuple[str, Any]]) -> str:
        """The text of calls, each given as its function's name and its arguments. Those may be JSON text."""
        spelt = (self.head(name) + self._spell(value) + usual_text(self.after_arguments) for name, value in calls)
        return usual_text(self.opening) + (self.separator or "").join(spelt) + self.closing

    def with_lead_required(self) -> "CallSyntax":
        """The same syntax, where calls would otherwise look like a JSON answer."""
        return dataclasses.replace(self, opening=self.lead, lead="") if self.lead else self

    def _spell(self, arguments: Any) -> str:
        if self.style != "json":
            return spell_arguments(arguments, STYLES[self.style])
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
