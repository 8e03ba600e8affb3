"""Keeps an output within a number of tokens, by always knowing a valid ending that still fits.

A closer reads the text so far and proposes short endings: `json_closer` from a schema's layouts, `expression_closer`
from any other constraint. Proposals may be wrong. `search` spells them in tokens and tries them on the real matcher,
and `matcher` lets a token through only once an ending after it has passed that test.
"""

from structgen_grammars.matching.budget.closers import Closer, closer_bytes, make_closer
from structgen_grammars.matching.budget.matcher import BudgetMatcher, BudgetTooSmallError

__all__ = ["BudgetMatcher", "BudgetTooSmallError", "Closer", "closer_bytes", "make_closer"]
