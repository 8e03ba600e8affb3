"""The JSON values of a schema in which no string or key holds an excluded text."""

from structgen_grammars.errors import UnsatisfiableSchemaError
from structgen_grammars.regex import expressions as rx
from structgen_grammars.schema.ir.shapes import Objects, Pattern, Shape, Strings
from structgen_grammars.schema.ir.terms import AllOf, Term
from structgen_grammars.schema.layout.layouts import Options
from structgen_grammars.schema.layout.space import ValueSpace
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.read.document import SchemaDocument
from structgen_grammars.schema.styles.space import containing, keys_outside, may_hold


class ExcludingSpace(ValueSpace):
    def __init__(self, document: SchemaDocument, options: Options, *, is_partial: bool, budget: Budget) -> None:
        holding = rx.either(*map(containing, options.excludes))
        self._keys, self._strings = keys_outside(holding), Strings(barred=(Pattern(holding, holding),))
        try:
            super().__init__(document, options, is_partial=is_partial, budget=budget)
        except UnsatisfiableSchemaError as error:
            ValueSpace(document, options, is_partial=is_partial, budget=Budget())  # Raises if the schema is to blame.
            cause = f"every value here holds {' or '.join(map(repr, options.excludes))}, which is excluded"
            raise UnsatisfiableSchemaError(cause, error.pointer, error.keyword) from None

    def _as_root(self, term: Term) -> Term:
        return AllOf(term.pointer, (term,))

    def _shapes(self, term: Term) -> list[Shape]:
        meet, shapes = self.normaliser.algebra.meet, []
        for shape in super()._shapes(term):
            if isinstance(shape, Objects):
                shapes.append(meet(shape, self._keys, None))
            elif any(may_hold(shape, text) for text in self.options.excludes):
                shapes.append(meet(shape, self._strings, None))
            else:
                shapes.append(shape)
        return [shape for shape in shapes if shape is not None]
