"""Regular languages over Unicode characters: ECMA-262 patterns, formats, and the algebra on them."""
