"""What the writers of all styles share."""

import math
from collections.abc import Mapping

from structgen_grammars.schema.emit.lark import times
from structgen_grammars.schema.emit.writer import RuleWriter
from structgen_grammars.schema.ir.shapes import Constants, Strings
from structgen_grammars.schema.layout.layouts import Extra
from structgen_grammars.schema.styles.lexemes import Markup, RawLexemes
from structgen_grammars.schema.styles.space import StyledSpace


class StyledWriter(RuleWriter):
    _space: StyledSpace

    def __init__(self, space: StyledSpace, prefix: str, canonical: bool, tokens: Mapping[str, int]) -> None:
        super().__init__(space, prefix, canonical)
        self.json_keys: dict[str, bool] = {}  # By key, or "" for all others: whether its element may hold JSON
        self._style = space.style
        self._markup = Markup(self.lark, tokens)
        self._texts, self._keys = RawLexemes(self.lark, {}), RawLexemes(self.lark, space.style.escapes)

    def _raw(self, shape: Constants | Strings, lexemes: RawLexemes) -> str:
        if isinstance(shape, Strings) and shape.verbatim:
            self.verbatim.append(shape)
        return lexemes.raw(shape)

    def _quick(self, shape: Constants | Strings) -> list[str]:
        """For a string with only its length bounded, a second terminal: the part of it that has no `<`.

        It adds no text. But llguidance sees a plain run of characters in it, and so allows most tokens wholesale.
        """
        if not isinstance(shape, Strings) or shape.max_length == math.inf:
            return []
        is_plain = shape._replace(min_length=0, max_length=math.inf) == self._space.anything
        if not is_plain or not all("<" in text for text in self._space.barred):
            return []
        return [self.lark.terminal(f"/[^<]/{times(shape.min_length, shape.max_length)}")]

    def _any_key(self, extra: Extra) -> str:
        return self.lark.terminal(" | ".join(self._raw(key, self._keys) for key in extra.keys))

    def _share_tables(self, inner: RuleWriter) -> None:
        """Let another writer add to these rules."""
        vars(inner).update({name: vars(self)[name] for name in vars(inner).keys() & vars(self).keys()})
