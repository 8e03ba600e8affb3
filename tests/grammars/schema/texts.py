"""Feeds texts to grammars."""

import json

LOOSE = {"whitespace": "flexible", "key_order": "any", "extra_keys": True}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def takes(grammar, text, source=None):
    """Whether a matcher accepts the whole text."""
    matcher = grammar.matcher(source)
    return all(map(matcher.accept, grammar.vocabulary.encode(text.encode()))) and matcher.is_complete()


def array_of(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def object_of(properties, **keywords):
    """An object that requires all its properties, unless told otherwise."""
    return {"type": "object", "properties": properties, "required": list(properties), **keywords}
