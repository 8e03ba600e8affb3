"""Reads regexes, EBNF and structural tags into one kind of expression, which every back end can print."""
