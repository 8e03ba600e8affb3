"""The named budgets of the schema compiler. They count work, not seconds, so that a refusal repeats."""

from __future__ import annotations

from structgen_grammars.errors import GrammarLimitError

MAX_NESTING = 100  # Subschemas inside subschemas, and groups inside groups of a pattern
MAX_SUBSCHEMAS = 100_000
MAX_ALTERNATIVES = 512  # Distinct shapes of one value, once its combinators are multiplied out
MAX_STEPS = 1_500_000  # Work of normalising, pattern automata included; a step takes about a microsecond
MAX_PATTERN_CHARS = 100_000
MAX_MIN_COUNT = 100_000  # minLength, minItems and the like
MAX_SHORTEST_CHARS = 100_000  # The shortest text of any one value
MAX_DIVISOR_STATES = 30_000
MAX_RULE_DEPTH = 800  # llguidance recurses once for each rule on a path, and a deep one overflows its stack
MAX_GRAMMAR_CHARS = 8_000_000

# What is written is bounded too, so that no model can go on for ever between two values or inside a number.
MAX_WHITESPACE = 32
MAX_DIGITS = 24  # On each side of the decimal point, unless a bound needs more


def exceeded(what: str, name: str, pointer: str | None = None, hint: str = "Simplify the schema.") -> GrammarLimitError:
    """The error for the limit called `name` in this module."""
    return GrammarLimitError(f"{what} (limit {name} = {globals()[name]:,})", pointer, hint=hint)


class Budget:
    """The steps left to one compile."""

    def __init__(self) -> None:
        self._left = MAX_STEPS
        self.pointer = "#"  # Where the work is being done, for the error

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise exceeded("the schema takes too much work to multiply out", "MAX_STEPS", self.pointer)

    def grant(self, steps: int) -> None:
        """Allow for work that is in proportion to the schema's size."""
        self._left += steps
