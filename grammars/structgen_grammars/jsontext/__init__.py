"""Reads JSON text that may be unfinished. For a finished text whose offsets do not matter, use `json`.

`lexer` cuts the text into lexemes, `paths` tells where in the value each one stands, and `strings` looks inside one.
"""
