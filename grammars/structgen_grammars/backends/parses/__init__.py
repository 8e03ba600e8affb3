"""Masks for what one greedy lexer cannot follow, by keeping every live parse of the output.

`automaton` reads all but the schemas' values, a byte or a token at a time. `values` has llguidance read each value on
its own, from wherever one may have begun. `masks` finds the tokens that some parse can take, for `matcher`.
`arguments` uses the automaton to find the styled values of a finished text.
"""
