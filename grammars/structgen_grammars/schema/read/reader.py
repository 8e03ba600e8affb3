"""Reads a schema document into terms. Only what the root can reach is read."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from structgen_grammars.errors import InvalidSchemaError
from structgen_grammars.schema import limits
from structgen_grammars.schema.ir import numbers
from structgen_grammars.schema.ir.shapes import WHOLE, Arrays, Atom, Numbers, Objects, Rule, Shape, Tally, having, when
from structgen_grammars.schema.ir.terms import ALWAYS, NEVER, Condition, OneOf, Term, Terms
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.read import atoms, unevaluated
from structgen_grammars.schema.read.atoms import Keywords
from structgen_grammars.schema.read.document import Place, SchemaDocument
from structgen_grammars.schema.read.keywords import KIND_OF_KEYWORD, REFERENCES
from structgen_grammars.schema.read.links import Links

_FEW_DEPENDENCIES = 6
_STEPS_PER_SUBSCHEMA = 40


class SchemaReader:
    def __init__(self, document: SchemaDocument, terms: Terms, budget: Budget) -> None:
        self._document = document
        self._terms = terms
        self._budget = budget
        self._read: dict[Any, Term] = {}
        self._links = Links()
        self._depth = 0
        self._num_parts = 0

    def read(self) -> Term:
        """The root's term, with every reference linked."""
        root = self.term(self._document.root)
        while self._links.unread:
            link, place = self._links.unread.pop()
            link.target = self.term(place)
        self._links.refuse_loops()
        return root

    def term(self, place: Place) -> Term:
        if isinstance(place.schema, bool):
            return ALWAYS if place.schema else NEVER
        if not isinstance(place.schema, dict):
            raise InvalidSchemaError("a schema must be an object or a boolean", place.pointer)
        identity = place.identity
        if identity not in self._read:
            if self._depth >= limits.MAX_NESTING:
                raise limits.exceeded("the schema is nested too deeply", "MAX_NESTING", place.pointer)
            self._count_part(place.pointer)
            self._depth += 1
            self._read[identity] = self._combine(Keywords(place, self._document))
            self._depth -= 1
        return self._read[identity]

    def _count_part(self, pointer: str) -> None:
        self._num_parts += 1
        if self._num_parts > limits.MAX_SUBSCHEMAS:
            raise limits.exceeded("the schema has too many parts", "MAX_SUBSCHEMAS", pointer)
        self._budget.grant(_STEPS_PER_SUBSCHEMA)

    def _subterm(self, keywords: Keywords, keyword: str) -> Term:
        return self.term(keywords.child(keyword)) if keyword in keywords.values else ALWAYS

    def _combine(self, keywords: Keywords) -> Term:
        """The conjunction of a subschema's keywords. The order of its parts is what orders declared keys."""
        kinds = set()
        parts: list[Term] = []
        own_place = 0
        for keyword in keywords.values:
            if keyword in KIND_OF_KEYWORD:
                kinds.add(KIND_OF_KEYWORD[keyword])
                own_place = len(parts) if keyword == "properties" else own_place
            elif keyword != "type":
                parts += self._applicator(keywords, keyword)
        if kinds or "type" in keywords.values:
            parts.insert(own_place, Atom(keywords.place.pointer, self._own_shapes(keywords, kinds)))
        if "required" in keywords.values:
            declared = keywords.get("properties", dict)
            if undeclared := [name for name in keywords.values["required"] if name not in declared]:
                parts.append(Atom(keywords.pointer("required"), when(having(undeclared))))
        return parts[0] if len(parts) == 1 else self._terms.all_of(parts, keywords.place.pointer)

    def _own_shapes(self, keywords: Keywords, kinds: set[str]) -> tuple[Shape, ...]:
        shapes = {kind: self._shape(keywords, kind) for kind in WHOLE if kind in kinds} if kinds else {}
        names = atoms.types(keywords) if "type" in keywords.values else list(WHOLE)
        if len(names) == 1 and names[0] != "integer":
            return (shapes.get(names[0]) or WHOLE[names[0]],)
        found = {name: shapes.get(name) or WHOLE[name] for name in names if name != "integer"}
        if "integer" in names and "number" not in names:
            bounds = shapes.get("number") or Numbers()
            assert isinstance(bounds, Numbers)
            step = numbers.common_step(bounds.step, 1)
            found["number"] = Numbers("number", bounds.low, bounds.high, step, bare_integers=keywords.place.draft == 4)
        return tuple(found.values())

    def _shape(self, keywords: Keywords, kind: str) -> Shape:
        if kind == "object":
            return self._object_shape(keywords)
        if kind == "array":
            return self._array_shape(keywords)
        return atoms.string_shape(keywords) if kind == "string" else atoms.number_shape(keywords)

    def _array_shape(self, keywords: Keywords) -> Arrays:
        tallies = []
        if "contains" in keywords.values:
            counts = keywords.counts("minContains", "maxContains", default=1)
            tallies.append(Tally(self._subterm(keywords, "contains"), 0, *counts))
        prefix = tuple(map(self.term, keywords.children("prefixItems")))
        low, high = keywords.counts("minItems", "maxItems")
        unique = keywords.get("uniqueItems", bool)
        return Arrays("array", prefix, self._subterm(keywords, "items"), low, high, tuple(tallies), unique)

    def _object_shape(self, keywords: Keywords) -> Objects:
        properties = {name: self.term(place) for name, place in keywords.named_children("properties").items()}
        declared = (((), tuple(properties)),) if "properties" in keywords.values else ()
        required = dict.fromkeys(keywords.names("required", keywords.values.get("required", [])), True)
        additional = self._subterm(keywords, "additionalProperties")
        invited = (ALWAYS,) if "additionalProperties" in keywords.values and additional is not NEVER else ()
        rules: tuple[Rule, ...] = ()
        if additional is not ALWAYS:
            rules = (Rule(self._terms.all_of(map(self._terms.negate, self._links.key_patterns(keywords))), additional),)
        low, high = keywords.counts("minProperties", "maxProperties")
        own = {name: True for name in required if name in properties}  # The others are subject to the rules.
        return Objects("object", properties, own, rules, (), low, high, declared, invited)

    def _applicator(self, keywords: Keywords, keyword: str) -> Iterator[Term]:
        terms, pointer = self._terms, keywords.pointer(keyword)
        if keyword in REFERENCES:
            yield self._links.to(keywords.followed(keyword), pointer)
        elif keyword in ("enum", "const"):
            values = keywords.get("enum", list) if keyword == "enum" else [keywords.values["const"]]
            self._budget.grant(_STEPS_PER_SUBSCHEMA * len(values) // 8)
            yield Atom(pointer, atoms.constant_shapes(values, pointer, self._count_part))
        elif keyword in ("allOf", "anyOf", "oneOf"):
            parts = tuple(map(self.term, keywords.children(keyword)))
            if not parts:
                raise keywords.invalid(keyword, "an array of at least one schema")
            if keyword == "allOf" or len(parts) == 1:
                yield from parts
            else:
                yield terms.any_of(parts, pointer) if keyword == "anyOf" else OneOf(pointer, parts)
        elif keyword == "not":
            yield terms.negate(self._subterm(keywords, "not"))
        elif keyword == "if":
            test, then, otherwise = (self._subterm(keywords, name) for name in ("if", "then", "else"))
            yield self._choice(test, then, otherwise, pointer)
        elif keyword in ("unevaluatedItems", "unevaluatedProperties"):
            yield unevaluated.term(keywords, keyword, self._links, terms, self._budget)
        else:
            yield from self._object_applicator(keywords, keyword, pointer)

    def _object_applicator(self, keywords: Keywords, keyword: str, pointer: str) -> Iterator[Term]:
        if keyword == "patternProperties":
            rules = tuple(Rule(keys, self.term(place)) for keys, place in self._links.key_patterns(keywords).items())
            yield Atom(pointer, when(Objects(rules=rules, invited=tuple(rule.keys for rule in rules))))
        elif keyword == "propertyNames":
            other_keys = self._terms.negate(self._subterm(keywords, keyword))
            yield Atom(pointer, when(Objects(rules=(Rule(other_keys, NEVER),))))
        elif keyword == "dependentRequired":
            for name, needs in keywords.get(keyword, dict).items():
                needed = Atom(pointer, (having(keywords.names(keyword, needs)),))
                yield self._choice(Atom(pointer, (having([name]),)), needed, ALWAYS, pointer)
        elif keyword == "dependentSchemas":
            yield from self._dependent_schemas(keywords, keyword, pointer)

    def _dependent_schemas(self, keywords: Keywords, keyword: str, pointer: str) -> Iterator[Term]:
        """Each doubles the cases. So where there are many, the keys that ask for the same share one choice."""
        places, terms = keywords.named_children(keyword), self._terms
        groups = defaultdict(list)
        for name, schema in keywords.get(keyword, dict).items():
            groups[json.dumps(schema) if len(places) > _FEW_DEPENDENCIES else name].append(name)
        for names in groups.values():
            tests, then = [Atom(pointer, (having([name]),)) for name in names], self.term(places[names[0]])
            if len(tests) == 1:
                yield self._choice(tests[0], then, ALWAYS, pointer)
            else:
                yield terms.any_of((then, terms.all_of(map(terms.negate, tests))), pointer)

    def _choice(self, test: Term, then: Term, otherwise: Term, pointer: str) -> Term:
        terms = self._terms
        if then is otherwise:
            return then
        return terms.any_of(
            (terms.both(Condition(pointer, test), then), terms.both(terms.negate(test), otherwise)), pointer
        )
