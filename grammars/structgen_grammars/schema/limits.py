"""The named budgets of the schema compiler. They count work, not seconds, so that a refusal repeats."""

from structgen_grammars.errors import GrammarLimitError

MAX_NESTING = 100  # Subschemas inside subschemas, and groups inside groups of a pattern
MAX_SUBSCHEMAS = 25_000  # Each array or object in an enum counts as one, and so does each value inside it
MAX_ALTERNATIVES = 512  # Distinct shapes of one value, once its combinators are multiplied out
MAX_STEPS = 600_000  # Work of normalising, pattern automata included, beyond what the schema's size accounts for
MAX_KEPT_ALTERNATIVES = 6  # Where those two limits are hit: the ways to fail a negated schema that are still written
MAX_PATTERN_CHARS = 100_000
MAX_MIN_COUNT = 100_000  # minLength, minItems and the like
MAX_SHORTEST_CHARS = 1_000_000  # The shortest text of any one value
MAX_FORCED_VALUES = 5_000  # Values with a single spelling inside one value
MAX_NUMBER_DIGITS = 100  # Of a multipleOf, and of the smallest integer or multiple that is allowed
MAX_DIVISOR_STATES = 30_000  # Of the graphs for one value's multiples
MAX_REMAINDERS = 1_000  # Of those graphs together, each counted up to 100: a mask follows them all
MAX_TRIAL_FUEL = 500_000  # llguidance's work on one mask, when a string is tried out beforehand
MAX_RULE_DEPTH = 800  # llguidance recurses once for each rule on a path, and a deep one overflows its stack
MAX_GRAMMAR_CHARS = 8_000_000

# What is written is bounded too, so that no model can go on for ever between two values or inside a number.
MAX_WHITESPACE = 32
MAX_EARLY_EXTRAS = 30  # Keys that the schema does not name, while a required key is missing
MAX_DIGITS = 24  # On each side of the decimal point, unless a bound needs more


def exceeded(what: str, name: str, pointer: str | None = None, hint: str = "Simplify the schema.") -> GrammarLimitError:
    """The error for the limit called `name` in this module."""
    return GrammarLimitError(f"{what} (limit {name} = {globals()[name]:,})", pointer, hint=hint)


class Budget:
    """The steps left to one compile."""

    def __init__(self) -> None:
        self._left = MAX_STEPS
        self.pointer = "#"  # Where the work is being done, for the error
        self.could_keep_fewer = False  # Whether a negation gave more than MAX_KEPT_ALTERNATIVES

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise exceeded("the schema takes too much work to multiply out", "MAX_STEPS", self.pointer)

    def grant(self, steps: int) -> None:
        """Allow for work that is in proportion to the schema's size."""
        self._left += steps
