"""Lays out object shapes: which keys are written, in what order, and how many."""

import math
from collections.abc import Callable, Iterator, Sequence

from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.normalise import Normaliser
from structgen_grammars.schema.ir.shapes import NO_OTHER_KEY, Constants, Objects, Rule, Shape, Strings
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, Term
from structgen_grammars.schema.layout.layouts import Extra, Fault, Member, Options, RecordLayout

_MAX_LISTED_KEYS = 64  # A class with no more keys than this is treated as so many optional properties.
_ANY_MEMBER = Rule(ALWAYS, ALWAYS)


class RecordPlanner:
    def __init__(self, normaliser: Normaliser, options: Options, has_value: Callable[[Term], bool]) -> None:
        self._normaliser = normaliser
        self._terms = normaliser.terms
        self._options = options
        self._has_value = has_value

    def settle(self, shape: Objects, term: Term) -> Sequence[Shape]:
        """The shape as `extra_keys` narrows it, split so that only keys without a name are left to witnesses."""
        if not shape.witnesses:
            return [self._name_keys(self._narrow(shape))]
        shapes: Sequence[Shape] = [self._name_keys(shape)._replace(witnesses=())]
        for witness in shape.witnesses:
            shapes = self._normaliser.tidy((way for found in shapes for way in self._ways(found, witness)), term)
        return [self._narrow(found) if isinstance(found, Objects) else found for found in shapes]

    def fault(self, shape: Objects) -> Fault | None:
        """Why a settled shape has no value, if it has none."""
        for name in shape.required:
            if not self._has_value(shape.properties[name]):
                return Fault(f"the required property {name!r} can have no value", "required", shape.properties[name])
        if max(shape.min_properties, len(shape.required) + len(shape.witnesses)) > shape.max_properties:
            return Fault("more properties are needed than maxProperties allows", "maxProperties")
        if not all(self._extras(shape, witness) for witness in shape.witnesses):
            return Fault("no property can fail the negated schema", "not")
        needed = shape.min_properties
        if needed > len(shape.required):
            needed -= sum(map(self._has_value, shape.properties.values()))
            if needed > 0 and self.num_keys(self._extras(shape, _ANY_MEMBER), needed) < needed:
                return Fault("fewer properties are allowed than minProperties needs", "minProperties")
        return None

    def layout(self, shape: Objects) -> RecordLayout:
        """The record of a settled shape that has no fault."""
        declared = [name for name in shape.declared_names() if name in shape.properties]
        if not self._options.extra_keys:
            declared += shape.required
        in_order = set(declared if self._options.key_order == "schema" else ())
        ordered: list[Member] = []
        unordered: list[Member] = []
        for name in dict.fromkeys([*declared, *shape.properties]):
            if self._has_value(value := shape.properties[name]):
                (ordered if name in in_order else unordered).append(Member(name, value, name in shape.required))
        joint: tuple[Extra, ...] = ()
        if len(shape.witnesses) > 1:
            joint = self._extras(shape, Rule(*map(self._terms.all_of, zip(*shape.witnesses, strict=True))))
        extras = self._extras(shape, _ANY_MEMBER)
        min_optional = max(0, shape.min_properties - len(shape.required) - len(shape.witnesses))
        max_optional = shape.max_properties - len(shape.required) - len(shape.witnesses)
        all_fit = not extras and shape.max_properties >= len(ordered) + len(unordered)
        return RecordLayout(
            ordered=tuple(ordered),
            unordered=tuple(unordered),
            extras=extras,
            witnesses=tuple(self._extras(shape, witness) for witness in shape.witnesses),
            joint_witnesses=joint if shape.min_properties <= len(shape.required) + 1 else (),
            min_optional=min_optional,
            max_optional=math.inf if all_fit else max_optional,
        )

    def num_keys(self, extras: tuple[Extra, ...], limit: int) -> int:
        """How many keys the extras surely have, counted up to `limit`."""
        return min(limit, sum(len(self._listing(extra.keys, limit) or range(limit)) for extra in extras))

    def _narrow(self, shape: Objects) -> Objects:
        """Unless `extra_keys` is set or a witness may need others, keep only the keys that the schema asks for."""
        if self._options.extra_keys or shape.witnesses or not shape.declared or ALWAYS in shape.invited:
            return shape
        invited = self._terms.any_of(shape.invited)
        wanted = {name for _, names in shape.declared for name in names}.union(shape.required)
        properties = {
            name: value if name in wanted or self._normaliser.admits(invited, name) else NEVER
            for name, value in shape.properties.items()
        }
        rules = (Rule(self._terms.negate(invited), NEVER), *shape.rules) if shape.invited else (NO_OTHER_KEY,)
        narrow = shape._replace(properties=properties, rules=rules)
        if shape.min_properties > len(shape.required):
            named = sum(map(self._normaliser.is_possible, properties.values()))
            if named + self.num_keys(self._classes(narrow, _ANY_MEMBER), shape.min_properties) < shape.min_properties:
                return shape
        return narrow

    def _name_keys(self, shape: Objects) -> Objects:
        """Make properties of the keys in small classes, so that the grammar itself keeps them from repeating."""
        if not shape.witnesses and all(rule.keys is ALWAYS for rule in shape.rules):
            return shape
        properties = dict(shape.properties)
        for within in (_ANY_MEMBER, *shape.witnesses):
            for extra in self._classes(shape, within):
                for name in self._listing(extra.keys, _MAX_LISTED_KEYS) or ():
                    properties[name] = self._normaliser.algebra.value_of(shape, name)
        return shape._replace(properties=properties)

    def _ways(self, shape: Shape, witness: Rule) -> Iterator[Shape]:
        """The shapes in which one property or another is the member that the witness asks for."""
        assert isinstance(shape, Objects)
        normaliser = self._normaliser
        names = normaliser.witnessing_names(shape, witness)
        for name in names:
            failing = self._terms.both(shape.properties[name], self._terms.negate(witness.value))
            if name in shape.required and not normaliser.is_possible(failing):
                yield shape
                return
        for name in names:
            normaliser.budget.spend(10 + len(shape.properties) // 8)
            properties = {**shape.properties, name: self._terms.both(shape.properties[name], witness.value)}
            yield shape._replace(properties=properties, required={name: False, **shape.required})
        if self._classes(shape, witness):
            yield shape._replace(witnesses=(*shape.witnesses, witness))
            for other in shape.witnesses if shape.max_properties < math.inf else ():  # One key may have to serve two.
                merged = Rule(*map(self._terms.both, other, witness))
                yield shape._replace(witnesses=tuple(merged if w is other else w for w in shape.witnesses))

    def _extras(self, shape: Objects, within: Rule) -> tuple[Extra, ...]:
        return tuple(extra for extra in self._classes(shape, within) if self._has_value(extra.value))

    def _classes(self, shape: Objects, within: Rule) -> tuple[Extra, ...]:
        if NO_OTHER_KEY in shape.rules:
            return ()
        if within is _ANY_MEMBER and not shape.rules:
            return (Extra((Strings(excluded=tuple(shape.properties)),), ALWAYS),)
        extras = []
        for keys, value in self._normaliser.key_classes(shape, within):
            if found := tuple(filter(self._is_written, self._normaliser.keys(keys))):
                extras.append(Extra(tuple(key for key in found if isinstance(key, Constants | Strings)), value))
        return tuple(extras)

    def _is_written(self, key: Shape) -> bool:
        return not isinstance(key, Strings) or not strings.is_empty(key, self._normaliser.automata)

    def _listing(self, keys: tuple[Constants | Strings, ...], limit: int) -> list[str] | None:
        names: dict[str, None] = {}
        automata = self._normaliser.automata
        for shape in keys:
            found = shape.values if isinstance(shape, Constants) else strings.listing(shape, limit, automata)
            if found is None:
                return None
            names.update(dict.fromkeys(found))
        return list(names) if len(names) <= limit else None


def is_intrusive(shape: Objects) -> bool:
    """Whether the shape needs a key that the schema names only in order to rule something else out."""
    declared = {name for _, names in shape.declared for name in names}
    return bool(shape.witnesses) or any(not asked and name not in declared for name, asked in shape.required.items())
