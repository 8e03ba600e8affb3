"""Tells where in a tag's output a JSON value begins, since free text may look just like one.

The tag's grammar is printed again over bytes, with one more way on wherever a value may begin: a control token and
the name of the value's rule. No output holds that token, so it serves as a question.
"""

import re
from collections.abc import Callable
from functools import cache

from structgen_grammars.backends.llguidance.lark import print_lark
from structgen_grammars.matching.guard.probe import Probe
from structgen_grammars.regex.tree import Node, walk
from structgen_grammars.syntax.nodes import Json
from structgen_grammars.tokenizer_spec import byte_tokenizer
from structgen_grammars.vocabulary import Vocabulary

_QUESTION = 257


@cache
def probe_vocabulary() -> Vocabulary:
    """The bytes, the end of the sequence, and the token that asks."""
    return Vocabulary(byte_tokenizer(_QUESTION + 1))


def for_bytes(lark: str) -> str:
    """The grammar with a dead end wherever a style's marker may be its token, which the bytes lack."""
    return re.sub(r"(?m)^(json\d+_\d+): <\[\d+\]>$", rf'\1: <[{_QUESTION}]> "?"', lark)


def print_locator(root: Node, json_rule: Callable[[Json], str]) -> str:
    """The grammar to ask, but for the rules of its schemas."""
    rules = dict.fromkeys(json_rule(node) for node in walk(root) if isinstance(node, Json))
    places = [f'at_{rule}: {rule} | <[{_QUESTION}]> "{rule};"\n' for rule in rules]
    return print_lark(root, probe_vocabulary(), lambda node: f"at_{json_rule(node)}") + "".join(places)


def may_begin(probe: Probe, text: bytes, rule: str) -> bool:
    """Whether a value of the rule may follow the text. A text that the probe cannot read rules nothing out."""
    return probe.takes(text, [_QUESTION, *f"{rule};".encode()]) is not False
