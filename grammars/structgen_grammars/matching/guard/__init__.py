"""Keeps keys, and the items of unique arrays, from repeating: the one thing that the grammar cannot do.

`plan` says at compile time where to watch, `reader` follows the text, and `watch` finds the tokens to forbid.
"""
