"""The one table of keywords, by draft, and the rewriting of older spellings into those of 2020-12."""

import re
from typing import Any

from structgen_grammars.errors import InvalidSchemaError, UnsupportedSchemaError

UNDECLARED = 0  # No $schema: 2020-12, with the older spellings and OpenAPI's `nullable`

_ENFORCED = {  # By the first and last draft that has them
    (4, 2020): "type enum minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern "
    "format items minItems maxItems uniqueItems properties required additionalProperties patternProperties "
    "minProperties maxProperties dependencies allOf anyOf oneOf not $ref x-verbatim",
    (4, 2019): "additionalItems",
    (6, 2020): "const contains propertyNames",
    (7, 2020): "if then else",
    (2019, 2019): "$recursiveRef",
    (2019, 2020): "minContains maxContains dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties",
    (2020, 2020): "prefixItems $dynamicRef",
    (UNDECLARED, UNDECLARED): "nullable",
}
ANNOTATIONS = frozenset(
    {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$defs", "definitions"}
    | {"$comment", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"contentEncoding", "contentMediaType", "contentSchema", "discriminator", "example", "externalDocs", "xml"}
)
ENFORCED = {
    draft: frozenset(
        keyword
        for (first, last), keywords in _ENFORCED.items()
        if draft == UNDECLARED or first <= draft <= last
        for keyword in keywords.split()
    )
    for draft in (UNDECLARED, 4, 6, 7, 2019, 2020)
}
KNOWN_KEYWORDS = ENFORCED[UNDECLARED] | ANNOTATIONS

_KEYWORDS_OF_KIND = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format x-verbatim",
    "array": "prefixItems items minItems maxItems uniqueItems contains",
    "object": "properties required additionalProperties minProperties maxProperties",
}
KIND_OF_KEYWORD = {keyword: kind for kind, keywords in _KEYWORDS_OF_KIND.items() for keyword in keywords.split()}

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
SCHEMA_MAPS = frozenset({"properties", "patternProperties", "dependentSchemas"})
SCHEMA_LISTS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
SCHEMA_VALUES = frozenset(
    {"not", "if", "then", "else", "items", "contains", "additionalProperties", "propertyNames"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)

NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}  # Idle without it
_OLDER = frozenset({"nullable", "dependencies", "additionalItems", "exclusiveMinimum", "exclusiveMaximum"})
_REWRITTEN = _OLDER.union(NEEDS)
_DRAFT_URI = re.compile(r"https?://json-schema\.org/(?:draft-0(\d)|draft/(2019|2020)-\d\d)/(?:hyper-)?schema#?")


def draft_of(schema: dict[str, Any], outer: int, pointer: str) -> int:
    """The draft that a schema's `$schema` names, or else that of its surroundings."""
    uri = schema.get("$schema")
    found = _DRAFT_URI.fullmatch(uri) if isinstance(uri, str) else None
    if not found:
        return outer
    draft = int(found[1] or found[2])
    if draft < 4:
        raise UnsupportedSchemaError(
            f"draft {draft} is too old", f"{pointer}/$schema", "$schema", "Use draft 4 or later."
        )
    return 4 if draft == 5 else draft


def current_keywords(schema: dict[str, Any], draft: int, pointer: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The keywords that constrain a value, in their order and as 2020-12 spells them, and the old names of any."""
    if 4 <= draft <= 7 and "$ref" in schema:
        return {key: value for key, value in schema.items() if key in ("$ref", "x-verbatim")}, {}
    enforced = ENFORCED[draft]
    keywords = {key: value for key, value in schema.items() if key in enforced}
    if _REWRITTEN.isdisjoint(keywords) and not isinstance(keywords.get("items"), list):
        return keywords, {}
    for keyword in NEEDS.keys() & keywords.keys():
        if NEEDS[keyword] not in keywords:
            del keywords[keyword]
    return keywords, _upgrade(keywords, pointer)


def _upgrade(keywords: dict[str, Any], pointer: str) -> dict[str, str]:
    old_names = {}
    if keywords.pop("nullable", None) is True and "type" in keywords:
        types = keywords["type"] if isinstance(keywords["type"], list) else [keywords["type"]]
        keywords["type"] = types if "null" in types else [*types, "null"]
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keywords.get(flag), bool) and keywords.pop(flag) and bound in keywords:
            keywords[flag], old_names[flag] = keywords.pop(bound), bound
    additional = keywords.pop("additionalItems", None)
    if isinstance(keywords.get("items"), list):
        prefix = keywords.pop("items")
        if prefix:
            keywords["prefixItems"], old_names["prefixItems"] = prefix, "items"
        if additional is not None:
            keywords["items"], old_names["items"] = additional, "additionalItems"
    dependencies = keywords.pop("dependencies", {})
    if not isinstance(dependencies, dict):
        raise InvalidSchemaError("dependencies must be an object", f"{pointer}/dependencies", "dependencies")
    for name, needs in dependencies.items():
        keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        present = keywords.get(keyword, {})
        if not isinstance(present, dict) or name in present:
            raise InvalidSchemaError(f"dependencies clashes with {keyword}", f"{pointer}/dependencies", "dependencies")
        keywords[keyword], old_names[keyword] = {**present, name: needs}, "dependencies"
    return old_names
