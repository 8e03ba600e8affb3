"""Host names and e-mail addresses."""

import json
import random

import pytest

from structgen_grammars.regex.assertions import language
from structgen_grammars.regex.automata import Automata
from structgen_grammars.schema.ir import formats, punycode
from structgen_grammars.schema.limits import Budget
from tests.grammars.driving import admits, random_text

LONGEST = ".".join(["a" * 63] * 3 + ["b" * 61])
HOSTS = [LONGEST, "a.b.c.d.e.f.g.h.i.j.example", "xn--bcher-kva.example", "shop.xn--mnchen-3ya.xn--p1ai"]
BAD_HOSTS = [LONGEST + "b", "a" * 64, "a..b", "a-.b", "ab--c", "xn--a", "xn--bcher-kv", "xn--ls8h"]


@pytest.mark.parametrize("beside", [{}, {"pattern": "[a-z]$"}])
def test_what_is_valid_can_be_written(by_byte, beside):
    emails = ["a@" + host for host in HOSTS] + ["a." * 31 + "bc@d", "a" * 40 + ".b@c"]
    bad_emails = ["a@" + host for host in BAD_HOSTS] + ["a." * 32 + "b@c", "a..b@c", "a.@c"]
    for name, good, bad in [("hostname", HOSTS, BAD_HOSTS), ("email", emails, bad_emails)]:
        grammar = by_byte.json_schema({"type": "string", "format": name, **beside})
        assert [text for text in good + bad if admits(grammar, json.dumps(text))] == good
        assert [text for text in good + bad if grammar.check(json.dumps(text))] == good


def test_a_host_name_has_as_many_labels_as_fit(by_byte):
    grammar = by_byte.json_schema({"type": "string", "format": "hostname"})
    assert admits(grammar, json.dumps("a." * 126 + "a")) and not admits(grammar, json.dumps("a." * 127 + "a"))


@pytest.mark.parametrize("name", ["hostname", "idn-hostname", "email", "idn-email"])
def test_what_is_written_is_valid(by_byte, name):
    grammar, rng = by_byte.json_schema({"type": "string", "format": name, "minLength": 200}), random.Random(0)
    assert formats.is_valid(name, json.loads(random_text(grammar, rng, 400)))


def test_the_punycode_that_is_written_is_valid():
    automata, rng, start = Automata(Budget()), random.Random(0), language(f"^{punycode.labels()}$")
    for _ in range(1000):
        label, state = "", start
        while moves := automata.moves(state):
            chars, state = rng.choice(moves)
            label += chr(rng.randint(*rng.choice(chars)))
        assert formats.is_valid("idn-hostname", f"1.{label}") and formats.is_valid("hostname", label), label
