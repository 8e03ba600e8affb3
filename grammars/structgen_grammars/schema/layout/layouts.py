"""Layouts: the last form of the IR, which says how each value may be written. `ValueSpace.choices` gives them.

In a layout every term has a value, and every choice that the layout allows can be completed. Scalars keep their
shapes (`Constants`, `Numbers`, `Strings`), which are then known not to be empty.
"""

from dataclasses import dataclass
from typing import NamedTuple

from structgen_grammars.schema.ir.shapes import Arrays, Constants, Scalar, Strings
from structgen_grammars.schema.ir.terms import Term
from structgen_grammars.schema.limits import MAX_EARLY_EXTRAS, MAX_WHITESPACE


@dataclass(frozen=True, slots=True)
class Options:
    """Which of the valid texts are written."""

    whitespace: str = "standard"
    key_order: str = "schema"
    extra_keys: bool = False
    max_whitespace: int = MAX_WHITESPACE  # In one gap
    excludes: tuple[str, ...] = ()  # No string or key holds one of these.


class Member(NamedTuple):
    name: str
    value: Term
    required: bool


class Extra(NamedTuple):
    """Members whose key has one of the shapes. Those are never among the record's named members."""

    keys: tuple[Constants | Strings, ...]
    value: Term


class RecordLayout(NamedTuple):
    """An object: the `ordered` members in that order, then `unordered` ones and `extras` in any. No key repeats."""

    ordered: tuple[Member, ...]
    unordered: tuple[Member, ...]
    extras: tuple[Extra, ...]
    witnesses: tuple[tuple[Extra, ...], ...]  # For each of these, one of its extras must be present
    joint_witnesses: tuple[Extra, ...]  # Extras that serve all the witnesses at once
    min_optional: int  # Bounds on the number of members that are neither required nor serving a witness
    max_optional: float
    kind: str = "object"

    @property
    def members(self) -> tuple[Member, ...]:
        return self.ordered + self.unordered

    @property
    def max_early_extras(self) -> int | None:
        """How many extras may come while a required member is missing. None if no bound is needed."""
        can_put_off = self.extras and any(member.required for member in self.unordered)
        return MAX_EARLY_EXTRAS if can_put_off and self.max_optional > MAX_EARLY_EXTRAS else None

    def extra_values(self) -> list[Term]:
        return [extra.value for extras in (self.extras, self.joint_witnesses, *self.witnesses) for extra in extras]

    def values(self) -> list[Term]:
        """The terms of all members, named or not."""
        return [member.value for member in self.members] + self.extra_values()


class Stage(NamedTuple):
    """A state of the automaton that counts an array's items for `contains`."""

    moves: tuple[tuple[Term, int], ...]  # The next item, and the index of the stage after it
    fewest: int  # How many more items there may be before the tallies are met; 0 if the array may end here
    most: float


class SeriesLayout(NamedTuple):
    """An array. Items up to `shape.max_items` have values. With `stages`, the items are a path from the first."""

    shape: Arrays
    stages: tuple[Stage, ...]
    kind: str = "array"


Layout = Scalar | SeriesLayout | RecordLayout


class Fault(NamedTuple):
    """Why a shape is never written."""

    cause: str
    keyword: str | None = None
    part: Term | None = None  # The member or item that has no value
    is_gap: bool = False  # Values may exist, but none that can be enforced
