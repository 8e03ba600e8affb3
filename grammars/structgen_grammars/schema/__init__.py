"""The JSON Schema front end. `compile` takes a schema through four folders, within the budgets of `limits`.

1. `read`: `document` resolves references, `keywords` restates old drafts, and `reader` makes terms.
2. `ir`: `terms` are formulas whose leaves are `shapes`. `normalise` multiplies a term out into a union of shapes, by
   the intersection and complement of `algebra`.
3. `layout`: `space` cuts away what cannot be completed and applies the options, which gives `layouts`.
4. `emit`: `writer` writes those as Lark rules. What rules cannot say is left to `matching/guard`.

`styles` writes the same layouts in the notations of tool arguments.
`handover` carries a value space to the process that decodes. For verbatim strings, `source` cuts a request's text
into pieces, and `mentions` places an output's strings in it. `validator` checks a finished text by other means.
"""
