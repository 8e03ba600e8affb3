"""Random schemas and instances over a small world of keys and values, so that the two often meet."""

KEYS = ["a", "b", "ab", "c"]
SCALARS = [None, True, False, 0, 1, 2, 3, -1, 6, 10, 1.5, 0.5, -2.25, 2.0, "", "a", "b", "ab", "abc", "ba", "é", "a\n"]
PATTERNS = ["^a", "b$", "^[ab]*$", "a.", "^(?!ab)", "^.{2}$", "^(a|b)$", r"\bb", "c"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def instance(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.33:
        return {key: instance(rng, depth - 1) for key in rng.sample([*KEYS, "zz"], rng.randrange(4))}
    if kind < 0.58:
        return [instance(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice(SCALARS)


def schema(rng, depth=2):
    """uniqueItems stays at the top and out of reach of references: negated or in a union, it admits too little."""
    body = _keywords(rng, depth, False)
    return {"$defs": {"d": _subschema(rng, 1), "body": body}, "$ref": "#/$defs/body", "uniqueItems": rng.random() < 0.2}


def _subschema(rng, depth, may_refer=False):
    if rng.random() < 0.1:
        return rng.random() < 0.7
    return _keywords(rng, depth, may_refer)


def _keywords(rng, depth, may_refer):
    def inner():
        return _subschema(rng, depth - 1, True)

    def beside():
        return _subschema(rng, depth - 1, may_refer)

    def named(names, make):
        return {name: make() for name in rng.sample(names, rng.randint(1, 2))}

    def some(make):
        return [make() for _ in range(rng.randint(2, 3))]

    def count():
        return rng.randrange(4)

    def number():
        return rng.choice([0, 1, 2, 3, -1, 1.5, 0.5, 10])

    makers = {
        "type": lambda: rng.choice(TYPES) if rng.random() < 0.7 else rng.sample(TYPES, 2),
        "enum": lambda: some(lambda: instance(rng, 1)),
        "const": lambda: instance(rng, 1),
        "multipleOf": lambda: rng.choice([2, 3, 0.5, 1.5, 0.25, 10]),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
        "dependentRequired": lambda: named(KEYS, lambda: [rng.choice(KEYS)]),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], count),
    }
    nested = {
        "properties": lambda: named(KEYS, inner),
        "patternProperties": lambda: named(PATTERNS, inner),
        "dependentSchemas": lambda: named(KEYS, beside),
        "prefixItems": lambda: some(inner),
        "allOf": lambda: some(beside),
        "anyOf": lambda: some(beside),
        "oneOf": lambda: some(beside),
        "not": beside,
        "if": beside,
        "contains": inner,
        **dict.fromkeys(["items", "additionalProperties", "propertyNames"], inner),
        **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], inner),
    }
    found = {}
    for _ in range(rng.randint(1, 3)):
        table = nested if depth > 0 and rng.random() < 0.6 else makers
        keyword = rng.choice(list(table))
        found[keyword] = table[keyword]()
    if "if" in found:
        found |= {keyword: beside() for keyword in rng.sample(["then", "else"], rng.randint(1, 2))}
    if "contains" in found:
        found |= {keyword: count() for keyword in rng.sample(["minContains", "maxContains"], rng.randrange(3))}
    if may_refer and rng.random() < 0.15:
        found["$ref"] = rng.choice(["#/$defs/body", "#/$defs/d"])
    return found
