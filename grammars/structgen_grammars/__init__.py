"""Schemas, regexes and grammars compiled to token bitmasks."""
