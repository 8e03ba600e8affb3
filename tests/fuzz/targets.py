"""What a fuzzer runs on each of our readers. A target returns, or has found a fault."""

import json
import random
import re
import warnings
from contextlib import suppress
from functools import cache, partial

from structgen.engine.inflight.stops.buffer import StopSet
from structgen.engine.inflight.stops.nfa import StopPatternError
from structgen_grammars import Constraint, GrammarCompiler, GrammarError, Vocabulary
from structgen_grammars.jsontext import lexer, paths, strings
from tests.fuzz.inputs import JSON, REGEX, Speller
from tests.grammars.driving import allowed

_MAX_TOKENS = 24
_SOURCE = 'a "b"\né c'
_STOPPED_TEXT = "ab\nA0 é9cab"


@cache
def _compiler():
    return GrammarCompiler(Vocabulary.of_bytes(), cache_bytes=1 << 20)


def compile_and_walk(kind, text):
    """It is refused, or no mask is empty and an output that may end passes the final check."""
    compiler, rng, output = _compiler(), random.Random(0), b""
    with suppress(GrammarError):
        grammar = compiler.compile(Constraint(kind, text))
        matcher = grammar.matcher(_SOURCE)
        names_tokens = "<[" in text or 'token"' in text or 'tokens"' in text  # Those may be bytes that are no text.
        for _ in range(_MAX_TOKENS):
            if matcher.is_complete() and not names_tokens:
                assert grammar.check(output.decode(), _SOURCE), f"{output!r} fails the final check"
            options = sorted(allowed(matcher))
            assert options, f"a dead end after {output!r}"
            token = rng.choice(options)
            if token in compiler.vocabulary.eos_token_ids:
                return
            assert matcher.accept(token), f"the mask allowed {token} after {output!r}"
            output += compiler.vocabulary.token_bytes(token)


def stop_at(pattern):
    """It is refused, or stops where Python, which has no POSIX classes, finds it."""
    with suppress(StopPatternError):
        buffer = StopSet(patterns=[pattern]).buffer()
        buffer.push(_STOPPED_TEXT)
        assert "[:" in pattern or bool(buffer.match) == bool(re.search(pattern, _STOPPED_TEXT))


def read_unfinished(text):
    """Byte by byte gives the same lexemes as all at once."""
    data, state, path, pieces = text.encode(errors="surrogatepass"), lexer.START, (), []
    for index in range(len(data)):
        lexemes, state = state.feed(data[index : index + 1])
        pieces += [(lexeme, start + index, end + index) for lexeme, start, end in lexemes]
        if state.mode in (lexer.STRING, lexer.ESCAPE):
            with suppress(ValueError):
                strings.split_string(state.begun[1:])
    whole, end_state = lexer.START.feed(data)
    assert (pieces, state) == (list(whole), end_state)
    for lexeme, _, _ in lexer.lexemes_of(text):
        path = paths.after_lexeme(path, lexeme)


def _pattern_schema(speller):
    return json.dumps({"type": "string", "pattern": speller.regex()})


# For each reader: how bytes become its input, and what is done with that.
TARGETS = {
    "regex": (lambda speller: speller.text(REGEX, 16), partial(compile_and_walk, "regex")),
    "pattern": (_pattern_schema, partial(compile_and_walk, "json_schema")),
    "stop": (Speller.regex, stop_at),
    "ebnf": (Speller.ebnf, partial(compile_and_walk, "ebnf")),
    "lark": (Speller.lark, partial(compile_and_walk, "ebnf")),
    "tag": (lambda speller: json.dumps(speller.structural_tag()), partial(compile_and_walk, "structural_tag")),
    "schema": (lambda speller: json.dumps(speller.schema()), partial(compile_and_walk, "json_schema")),
    "json": (lambda speller: speller.text(JSON, 40), read_unfinished),
}


def spell(name, data):
    return TARGETS[name][0](Speller(data))


def run(name, text):
    with warnings.catch_warnings(action="ignore"):  # Python warns of sets that may change their meaning.
        TARGETS[name][1](text)
