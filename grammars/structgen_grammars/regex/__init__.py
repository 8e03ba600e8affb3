"""Regular expressions over Unicode characters.

    `pattern`, formats   -> ecma   -+          +-> assertions -> expressions, automata   for the schema compiler
                                    +-> tree --+-> the back ends' printers               for masks
    `regex`, stop_regex  -> python -+          +-> nfa                                   for stops and table sizes

`tree` is the one syntax tree, which keeps a pattern's order and shape. Each dialect has a reader that builds it, and
`structgen_grammars.syntax` adds the nodes of grammars and tags. `expressions` is a pattern's compiled form: a set of
strings, which can be intersected, complemented and compared, with no anchors or look-around left. `automata` answers
questions about such sets. `lookaround` uses both to rid a tree of its assertions, for `regex` and for what `assertions`
cannot express. Sets of characters come from `charsets`, `brackets` and `properties`.
"""
