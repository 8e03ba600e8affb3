"""The JSON Schema front end.

A schema passes through these forms:

1. `document` resolves references, and `keywords` restates old drafts.
2. `reader` makes `terms`: formulas whose leaves are `shapes`.
3. `normalise` multiplies a term out into a union of shapes, by the intersection and complement of `algebra`.
4. `space` cuts away what cannot be completed and applies the options, which gives `layouts`.
5. `lowering` writes those as Lark rules, and `guard` plans for what rules cannot say.

`validator` checks a finished text by other means.
"""
