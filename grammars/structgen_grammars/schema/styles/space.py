"""The values of a schema that a style can spell."""

from functools import lru_cache

from structgen_grammars.errors import GrammarError, UnsatisfiableSchemaError, UnsupportedSchemaError
from structgen_grammars.regex import charsets
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.schema.ir.shapes import Atom, Constants, Objects, Pattern, Rule, Shape, Strings
from structgen_grammars.schema.ir.terms import NEVER, AllOf, Term
from structgen_grammars.schema.layout.layouts import Options
from structgen_grammars.schema.layout.space import ValueSpace
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.read.document import SchemaDocument
from structgen_grammars.schema.styles.table import STYLES, Style


class StyledSpace(ValueSpace):
    """No string holds the style's terminator, every key can stand bare, and the root is an object if it must be."""

    def __init__(
        self, document: SchemaDocument, options: Options, name: str, *, is_partial: bool, budget: Budget
    ) -> None:
        self.name = name
        self.style = style = STYLES[name]
        self.barred = tuple(filter(None, (style.terminator, *options.excludes)))
        holding = rx.either(*map(containing, self.barred))
        self._json_keys = keys_outside(holding) if self.barred else Objects()
        self._bare_keys = keys_outside(rx.either(holding, rx.other_than(_bare_keys(style))))
        self.anything = Strings(barred=(Pattern(holding, holding),))  # The strings that can be spelt
        try:
            super().__init__(document, options, is_partial=is_partial, budget=budget)
        except UnsatisfiableSchemaError as error:
            # This raises the same, unless the style is to blame.
            raise self._blame(error, ValueSpace(document, options, is_partial=is_partial, budget=Budget())) from None

    def _as_root(self, term: Term) -> Term:
        """A term of its own, since the schema may also stand inside itself, where it is spelt in another way."""
        return AllOf(term.pointer, (term,))

    def _shapes(self, term: Term) -> list[Shape]:
        style, is_root = self.style, term is self.root
        keys = self._bare_keys if is_root or style.item or not style.needs_object else self._json_keys
        shapes: list[Shape | None] = []
        for shape in super()._shapes(term):
            if isinstance(shape, Objects):
                shapes.append(self.normaliser.algebra.meet(shape, keys, None))
            elif not (is_root and style.needs_object):
                is_at_risk = any(may_hold(shape, text) for text in self.barred)
                shapes.append(self.normaliser.algebra.meet(shape, self.anything, None) if is_at_risk else shape)
        return [shape for shape in shapes if shape is not None]

    def _blame(self, error: GrammarError, plain: ValueSpace) -> GrammarError:
        if self.style.needs_object and not any(layout.kind == "object" for layout in plain.choices(plain.root)):
            cause = "the style spells only an object's members, and the schema admits no object"
            return UnsupportedSchemaError(cause, "#", "type", "Make the value a property of an object.")
        barred, in_keys = " or ".join(map(repr, self.barred)), self.style.not_in_keys
        cause = "the style cannot spell what is required here: " + f"no string may hold {barred}, and " * bool(barred)
        cause += "no key may be empty"
        cause += ", have a space at an end" * (not self.style.is_markup) + ", begin with /" * self.style.closes_by_name
        cause += f" or hold a control character{f' or one of {in_keys}' * bool(in_keys)}"
        return UnsupportedSchemaError(cause, error.pointer, error.keyword, "Rename the key, or allow another value.")


def containing(text: str) -> Regex:
    return rx.sequence(rx.ANYTHING, rx.literal(text), rx.ANYTHING)


def may_hold(shape: Shape, text: str) -> bool:
    """False only if the text is in no string of the shape. Most formats are thus spared a further condition."""
    if isinstance(shape, Constants):
        return shape.kind == "string" and any(text in value for value in shape.values)
    if not isinstance(shape, Strings) or shape.max_length < len(text):
        return False
    return all(_may_use(pattern.surely, ord(char)) for pattern in shape.patterns for char in text)


@lru_cache(maxsize=4096)
def _may_use(regex: Regex, code: int) -> bool:
    if regex.op is Op.CHARS:
        return charsets.contains(regex.chars, code)
    return regex.op is Op.NOT or (all if regex.op is Op.BOTH else any)(_may_use(part, code) for part in regex.parts)


def _bare_keys(style: Style) -> Regex:
    def chars(besides: str) -> Regex:
        return rx.one_of(charsets.invert([(0, 0x1F), *charsets.of_text(style.not_in_keys + besides)]))

    inside = rx.repeat(chars(""), 0, float("inf"))
    if style.is_markup:
        return rx.sequence(chars("/" * style.closes_by_name), inside)
    return rx.sequence(chars(" "), rx.repeat(rx.sequence(inside, chars(" ")), 0, 1))


def keys_outside(regex: Regex) -> Objects:
    """The objects that have no key in the set."""
    return Objects(rules=(Rule(Atom("#", (Strings(patterns=(Pattern(regex, regex),)),)), NEVER),))
