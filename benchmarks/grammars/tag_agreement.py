"""Compares the masks of random structural tags with xgrammar's, and their texts with Python's `re`.

    python -m benchmarks.grammars.tag_agreement

The vocabulary is small, and many of its tokens run across the parts of a tag. Each tag is given texts that it should
match, those texts with a change, and walks that follow our masks or xgrammar's.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import xgrammar
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from benchmarks.grammars.random_tags import CHARS, Drawer, Drawn, matches, with_tokens
from structgen_grammars import Grammar, GrammarCompiler, Matcher, Vocabulary
from structgen_grammars.backends.llguidance.union import UnionMatcher
from structgen_grammars.tokenizer_spec import rewrite_tokenizer

_PIECES = ["ab", "aa", "11", "1.", ".1", "1a", "1.a", "a1", "at", "atr", "tr", "true", "truea", "e}", "e}a", "e1", "ue"]
_PIECES += ['{"', '{"a', 'a{"', '>{"', '":', '""', '"a', 'a"', '">', '"a"1', "[1", "a[", "[]", "]]", "1]", "1]>", "]["]
_PIECES += ["a>", "<a", "<a>", "><", ">[", "b>a", "1,", "}{", "Ã©"]
_MAX_TOKENS = 14


def small_vocabulary(longer: list[str], added: list[str]) -> Vocabulary:
    """The bytes, some longer tokens, and some that are added."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *longer]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken("<end>", special=True), *map(AddedToken, added)])
    return Vocabulary(rewrite_tokenizer(tokenizer.to_str(), None, [len(pieces)], []))


class Comparison:
    """`counts` says how much has been compared."""

    def __init__(self, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._rng = random.Random(seed)
        self._vocabulary = vocabulary = small_vocabulary(_PIECES, ["<m>", "<n>"])
        self._ours = GrammarCompiler(vocabulary, cache_bytes=1)
        info = xgrammar.TokenizerInfo(vocabulary.text_bytes, stop_token_ids=list(vocabulary.eos_token_ids))
        self._theirs = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        # The two differ on purpose in JSON's whitespace and escapes, and in half a character of free text.
        letters = set(CHARS + "ruefalsmn")
        texts = enumerate(text.decode(errors="replace") for text in vocabulary.text_bytes)
        self._tokens = {token for token, text in texts if text and letters.issuperset(text)}
        self._tokens |= set(vocabulary.eos_token_ids)

    def faults(self, num_tags: int) -> Iterator[str]:
        """The first disagreement about each of so many tags."""
        for index in range(num_tags):
            drawn, has_tokens = Drawer(self._rng).draw(self._rng.randint(2, 5)), index % 4 == 3
            format_ = with_tokens(drawn.format, self._rng) if has_tokens else drawn.format
            tag = json.dumps({"type": "structural_tag", "format": format_}, ensure_ascii=False)
            grammar = self._ours.structural_tag(tag, whitespace="compact")
            self.counts["tags that keep every parse" if b'"tree"' in grammar.lowered.program else "tags in Lark"] += 1
            fault = None if has_tokens else next(self._text_faults(grammar, drawn), None)
            if fault := fault or next(self._mask_faults(grammar, tag, None if has_tokens else drawn), None):
                yield f"{fault}: {tag}"

    def _text_faults(self, grammar: Grammar, drawn: Drawn) -> Iterator[str]:
        for _ in range(6):
            text = drawn.sample()[:40]
            cut = self._rng.randint(0, len(text))
            for tried in (text, text[:cut] + self._rng.choice(["", *CHARS]) + text[cut + self._rng.randrange(2) :]):
                is_valid = matches(drawn, tried)
                self.counts["valid texts" if is_valid else "invalid texts"] += 1
                if grammar.check(tried) != is_valid:
                    yield f"{tried!r} is {'refused' if is_valid else 'taken'}"

    def _mask_faults(self, grammar: Grammar, tag: str, drawn: Drawn | None) -> Iterator[str]:
        compiled, spelling = self._theirs.compile_structural_tag(tag), self._vocabulary.token_bytes
        # In the one Lark grammar an added token is a marker or free text, and never a part of a regex's text.
        avoided = set() if b'"tree"' in grammar.lowered.program else set(self._vocabulary.markup)
        for _ in range(3):
            ours, theirs = grammar.matcher(), xgrammar.GrammarMatcher(compiled)
            path: list[bytes] = []
            while len(path) < _MAX_TOKENS:
                mine, other = self._our_tokens(ours), self._allowed(theirs.fill_next_token_bitmask)
                self.counts["masks"] += 1
                if doubted := (mine ^ other) - (self._vocabulary.markup.keys() - mine):
                    self.counts["masks settled by xgrammar's accept_token"] += 1  # Its masks and it can differ.
                    other = other - doubted | {token for token in doubted if theirs.fork().accept_token(token)}
                if (mine ^ other) & doubted:
                    only = ([*map(spelling, sorted(tokens))][:8] for tokens in (mine - other, other - mine))
                    yield "after {}, only we allow {} and only xgrammar {}".format(path, *only)
                text = b"".join(path).decode()
                if drawn and ours.is_complete() != matches(drawn, text):
                    yield f"`re` differs on whether {text!r} is whole"
                if not (options := sorted(mine - set(self._vocabulary.eos_token_ids) - avoided)):
                    break
                path.append(spelling(token := self._rng.choice(options)))
                if not (ours.accept(token) and theirs.accept_token(token)):
                    yield f"the last of {path} was allowed, and then refused"
                if self._rng.random() < 0.2:
                    ours = ours.fork()
                    ours.rollback(1)
                    ours.accept(token)

    def _our_tokens(self, matcher: Matcher) -> set[int]:
        """Where any branch has forced tokens, its mask has the first alone. So the other spellings are tried."""
        if not (isinstance(matcher, UnionMatcher) or matcher.forced_tokens()):
            return self._allowed(matcher.fill_mask)
        return {token for token in self._tokens if matcher.fork().accept(token)}

    def _allowed(self, fill: Any) -> set[int]:
        fill(mask := np.zeros(self._vocabulary.num_words, dtype=np.int32))
        return self._tokens.intersection(self._vocabulary.tokens_in(mask))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tags", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    comparison = Comparison(args.seed)
    for fault in comparison.faults(args.tags):
        comparison.counts["disagreements"] += 1
        print(fault)
    print(dict(comparison.counts))


if __name__ == "__main__":
    main()
