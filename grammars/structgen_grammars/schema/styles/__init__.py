"""Values in the notations that model families use for a tool's arguments, in place of JSON.

`table` says what each style looks like. `space` cuts away the values that a style cannot spell, and `writer` and
`elements` write rules for the rest, with the terminals of `lexemes` and `literals`. `reading` turns a finished text
back into a JSON value, and `spelling` does the reverse.
"""
