"""The parser that judges fuzzed outputs, which must itself say no."""

import itertools
import json
import re

import pytest

from structgen_grammars import Constraint
from structgen_grammars.backends.select import whole_expression
from structgen_grammars.check.derivations import derives

TEXTS = ["".join(chars) for length in range(6) for chars in itertools.product("ab", repeat=length)]


@pytest.mark.parametrize("pattern", ["(a|ab)*b?", "(a?){2,3}b", "(a*)*", "[ab]{2,}a", "(?!.*bb).{1,4}", ""])
def test_it_agrees_with_re(pattern):
    root = whole_expression(Constraint("regex", pattern))
    assert [text for text in TEXTS if derives(root, text)] == [text for text in TEXTS if re.fullmatch(pattern, text)]


def test_left_recursion_and_empty_rules():
    root = whole_expression(Constraint("ebnf", 'root ::= root "a" root "b" | ""'))
    assert [text for text in TEXTS if derives(root, text)] == ["", "ab", "aabb", "abab"]


def test_a_tags_values_are_validated():
    call = {"begin": "<f>", "schema": {"type": "integer", "maximum": 20}, "end": "</f>"}
    tag = {"type": "structural_tag", "triggers": ["<f"], "structures": [call]}
    root = whole_expression(Constraint("structural_tag", json.dumps(tag)))
    assert [derives(root, f"a<f>{inside}</f>b") for inside in ("12", "21", "x", "")] == [True, False, False, False]
