"""Reads EBNF, structural tags and plain schemas into the tree of `regex.tree`, which every back end can print."""
