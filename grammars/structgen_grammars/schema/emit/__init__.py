"""Writes the layouts of a schema as Lark rules for llguidance."""
