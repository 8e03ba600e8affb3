"""What a schema says of one position in a record."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.convert.kinds import kind_of
from structgen.client.extract.lazy import lazy_property
from structgen.client.extract.schemas import Schema
from structgen.client.extract.tree import Column, Leaf, Tree
from structgen.client.pointers import children

Node = dict[str, Any]
_MORE_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties")
_MOST_SLOTS = 5000  # Unions of recursive schemas can combine in very many ways.

_option = lru_cache(maxsize=4096)(json.loads)  # Narrowing reads the same labels for each text.


class Slot:
    """A subschema seen together with its branches (`anyOf`, `oneOf`, `allOf`), whatever their logic."""

    def __init__(self, schema: Schema, node: Any) -> None:
        self.schema = schema
        self.branches: list[Node] = []
        seen: dict[frozenset[Any], list[Node]] = {}
        waiting = [node]
        while waiting:
            branch = schema.resolve(waiting.pop(0))
            # Comparing only with branches of the same plain values keeps thousands of `const`s quick.
            alike = seen.setdefault(frozenset(item for item in branch.items() if isinstance(item[1], Hashable)), [])
            if branch not in alike:
                alike.append(branch)
                self.branches.append(branch)
                waiting[:0] = [inner for key in ("allOf", "anyOf", "oneOf") for inner in listed(branch.get(key))]
        self.descriptions = [text for text in self.values("description") if isinstance(text, str)]

    def values(self, keyword: str) -> list[Any]:
        """A keyword's value in each branch that has it."""
        return [branch[keyword] for branch in self.branches if keyword in branch]

    @lazy_property
    def members(self) -> dict[str, Slot]:
        """The slot of each property. Where branches share one, it is their union."""
        found: dict[str, list[Any]] = {}
        for properties in self.values("properties"):
            for name, node in properties.items() if isinstance(properties, dict) else ():
                found.setdefault(name, []).append(node)
        return {name: self.union(nodes) for name, nodes in found.items()}

    @lazy_property
    def items(self) -> list[Any]:
        return [node for key in ("prefixItems", "items") for value in self.values(key) for node in listed(value)]

    @lazy_property
    def item(self) -> Slot:
        """The slot of any item of a list."""
        return self.union(self.items)

    @lazy_property
    def _other_member(self) -> Slot:
        patterned = [node for nodes in self.values("patternProperties") for _, node in children(nodes)]
        return self.union([*self.values("additionalProperties"), *patterned])

    def inner(self, key: str | int) -> Slot:
        """The slot of a member or an item."""
        if isinstance(key, str):
            return self.members.get(key) or self._other_member
        leading = [nodes[key] for nodes in map(listed, self.values("prefixItems")) if key < len(nodes)]
        return self.union(leading) if leading else self.item

    def asks_for(self, key: str) -> bool:
        """Whether a server lets the model write this key, which for an undeclared one takes a keyword that asks."""
        is_open = any(value is not False for keyword in _MORE_KEYS for value in self.values(keyword))
        is_required = any(key in listed(keys) for keys in self.values("required"))
        return key in self.members or is_open or is_required or not self.values("properties")

    def union(self, nodes: list[Any]) -> Slot:
        return Slot(self.schema, {"anyOf": nodes})

    @lazy_property
    def types(self) -> list[str]:
        """The type names, or in their place the listed values as JSON."""
        return list(dict.fromkeys(name for branch in self.branches for name in types_of(branch)))

    @lazy_property
    def may_be_tag(self) -> bool:
        """Whether several branches of a union have this member, so that its value may settle what stands beside it."""
        return len(listed(self.branches[0].get("anyOf"))) > 1

    @lazy_property
    def is_nullable(self) -> bool:
        return "null" in self.types

    @lazy_property
    def options(self) -> list[Any]:
        """Every value that may stand here, where that is a choice among listed strings, booleans and null."""
        spelt = [word for name in self.types for word in (("true", "false") if name == "boolean" else (name,))]
        is_choice = all(word in ("true", "false", "null") or word.startswith('"') for word in spelt)
        return list(map(_option, dict.fromkeys(spelt))) if is_choice and len(spelt) > 1 else []

    @lazy_property
    def labels(self) -> list[str]:
        """The strings among the options."""
        return [option for option in self.options if isinstance(option, str)]

    @lazy_property
    def convertible(self) -> list[tuple[str, Node]]:
        """Each branch whose value may be quoted, with its kind. Where any string may stand, a quote would be one."""
        kinds = [(kind_of(branch), branch) for branch in self.branches]
        if any(not kind and "string" in types_of(branch) for kind, branch in kinds):
            return []
        return [(kind, branch) for kind, branch in kinds if kind]

    @lazy_property
    def least_items(self) -> int:
        """How many items a list cannot do without."""
        tuples = [
            len(nodes) for nodes in (*self.values("prefixItems"), *self.values("items")) if isinstance(nodes, list)
        ]
        return max([0, *tuples, *(count for count in self.values("minItems") if isinstance(count, int))])


def slotted(tree: Tree, slot: Slot, column: Column = ()) -> Iterator[tuple[Column, Slot, Leaf]]:
    """Each leaf of a record with its column and its slot."""
    if isinstance(tree, Leaf):
        yield column, slot, tree
    for key, branch in children(tree):
        inner = (*column, key if isinstance(key, str) else None)
        if isinstance(branch, Leaf):  # Most are, and a generator for each would double the cost.
            yield inner, slot.inner(key), branch
        else:
            yield from slotted(branch, slot.inner(key), inner)


def subschemas(node: Any) -> Iterator[Node]:
    """A schema and those in it that describe a value. The ones that only test it, as `if` and `not` do, are not."""
    if isinstance(node, dict):
        yield node
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            for _, inner in children(node[key]) if key in node else ():
                yield from subschemas(inner)
        for key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            for inner in listed(node[key]) if key in node else ():
                yield from subschemas(inner)


def shadowed(root: Node) -> list[Node]:
    """The subschemas of a convertible kind whose quote would stay unconverted, since a string may stand there."""
    nodes, copy = list(subschemas(root)), json.loads(json.dumps(root))
    for number, node in enumerate(list(subschemas(copy))):
        node[f"#{number}"] = True  # A slot's branches are copies, and this tells of what.
    waiting = [Slot(Schema(copy), copy)]
    seen: set[frozenset[str]] = set()
    found: set[str] = set()
    while waiting and len(seen) < _MOST_SLOTS:
        slot = waiting.pop()
        if (keys := frozenset(key for branch in slot.branches for key in branch if key[:1] == "#")) not in seen:
            seen.add(keys)
            found |= set() if slot.convertible else keys
            leading = max(map(len, map(listed, slot.values("prefixItems"))), default=0)
            waiting += [*slot.members.values(), *map(slot.inner, range(leading + 1)), slot._other_member]
    return [node for number, node in enumerate(nodes) if f"#{number}" in found and kind_of(node)]


def types_of(node: Node) -> list[str]:
    """The type names of one branch, or its listed values as JSON."""
    if "const" in node or "enum" in node:
        values = [node["const"]] if "const" in node else listed(node["enum"])
        return list(map(exact_json.dumps, values))
    implied = "object" if "properties" in node else "array" if "items" in node else None
    return [*map(str, listed(node.get("type", implied))), *(["null"] if node.get("nullable") is True else [])]


def listed(value: Any) -> list[Any]:
    """A keyword's value as a list, whether it is one, one thing or absent."""
    return value if isinstance(value, list) else [] if value is None else [value]
