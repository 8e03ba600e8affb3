"""Does `finish_within_budget` give valid output under tight limits? Random draws stand in for a model.

python -m benchmarks.grammars.budget CASES --tokenizer FOLDER --limit 500

A schema's limits are the token length of its shortest known valid instance, and a little more. A refusal there is
wrong. It is also run at the least limit that is taken, and replays that instance at exactly its length, where nothing
should be steered. Outputs are judged by jsonschema-rs. Times are compared with the plain matcher's on the same tokens.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.grammars.cases import Case, read_cases
from benchmarks.grammars.walks import judge_for
from structgen_grammars import Constraint, Grammar, GrammarCompiler, GrammarError
from structgen_grammars.constraint import KEY_ORDERS, WHITESPACE
from structgen_grammars.matching.budget import BudgetTooSmallError
from tests.grammars.matching.budget.drawing import RandomModel, ScriptedModel, least_budget, write

SLACKS = (0, 3, 20)


class Bench:
    """Counts outcomes, and lists each failure."""

    def __init__(self, compiler: GrammarCompiler, options: dict[str, Any]) -> None:
        self.counts: Counter[str] = Counter()
        self.failures: list[dict[str, Any]] = []
        self.seconds: Counter[str] = Counter()
        self.opening_s: list[float] = []
        self._compiler, self._options = compiler, options
        self._model = RandomModel(compiler.vocabulary, random.Random(0))

    def run(self, case: Case) -> None:
        """Try one schema at each of its limits."""
        self.counts["schemas"] += 1
        try:
            constraint = Constraint("json_schema", json.dumps(case["schema"]), **self._options)
            grammar = self._compiler.bind(self._compiler.lower(constraint, for_budget=True))
        except GrammarError:
            self.counts["schemas that do not compile"] += 1
            return
        judge = judge_for(case["schema"])
        if judge is None:
            self.counts["schemas judged by grammar.check"] += 1
        is_valid = judge or (lambda text: grammar.check(text.decode()))
        known = self._shortest_known(case, is_valid)
        self.counts["schemas with a known instance"] += known is not None
        started = time.thread_time()
        try:
            least = least_budget(grammar)
        except GrammarError as error:
            return self._fail(case, "refused at any limit", error=str(error))
        self.opening_s.append(time.thread_time() - started)
        for limit in sorted({least, *((len(known) if known else least) + slack for slack in SLACKS)}):
            self._draw(case, grammar, limit, is_valid)
        if known and len(known) >= least:
            self._replay(case, grammar, known)

    def _shortest_known(self, case: Case, is_valid: Callable[[bytes], bool]) -> list[int] | None:
        separators = (",", ":") if self._options["whitespace"] == "compact" else None
        data = (test["data"] for test in case["tests"] if test["valid"])
        texts = (json.dumps(one, ensure_ascii=False, separators=separators).encode(errors="replace") for one in data)
        return min(map(self._compiler.vocabulary.encode, filter(is_valid, texts)), key=len, default=None)

    def _draw(self, case: Case, grammar: Grammar, limit: int, is_valid: Callable[[bytes], bool]) -> None:
        self.counts["runs"] += 1
        try:
            output = write(grammar.budget_matcher(limit), self._model)
        except BudgetTooSmallError as error:
            return self._fail(case, "wrongly refused", limit=limit, error=str(error))
        text = b"".join(map(grammar.vocabulary.token_bytes, output.tokens))
        if len(output.tokens) > limit or not is_valid(text):
            return self._fail(case, "invalid", limit=limit, text=text.decode(errors="replace"))
        self.counts["valid runs"] += 1
        self.counts["steered runs"] += output.steered

    def _replay(self, case: Case, grammar: Grammar, tokens: list[int]) -> None:
        started = time.thread_time()
        if not _is_written(grammar, tokens):
            return
        plain_s, matcher = time.thread_time() - started, grammar.budget_matcher(len(tokens))
        started = time.thread_time()
        output = write(matcher, ScriptedModel(tokens, self._model))
        self.counts["replays"] += 1
        if output.tokens != tokens or output.steered:
            text = b"".join(map(grammar.vocabulary.token_bytes, output.tokens)).decode(errors="replace")
            return self._fail(case, "replay changed", text=text)
        self.seconds.update(plain=plain_s, budget=time.thread_time() - started)
        self.counts.update({"replayed tokens": len(tokens), "replayed redraws": output.num_redraws})

    def _fail(self, case: Case, kind: str, **details: Any) -> None:
        self.counts[kind] += 1
        self.failures.append({"name": case["name"], "kind": kind, **details})
        print(json.dumps(self.failures[-1]), file=sys.stderr)


def _is_written(grammar: Grammar, tokens: list[int]) -> bool:
    """Whether each token is in its mask, which an instance with its keys out of order is not."""
    matcher, mask = grammar.matcher(), grammar.vocabulary.mask_of(())
    for token in tokens:
        matcher.fill_mask(mask)
        if not (int(mask[token >> 5]) >> (token & 31) & 1 and matcher.accept(token)):
            return False
    return True


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases")
    parser.add_argument("--tokenizer", required=True, help="a transformers tokenizer's name or folder")
    parser.add_argument("--limit", type=int, default=500, help="how many cases to use")
    parser.add_argument("--skip", type=int, default=0, help="how many to pass over first")
    parser.add_argument("--whitespace", choices=WHITESPACE, default="standard")
    parser.add_argument("--key-order", choices=KEY_ORDERS, default="schema")
    parser.add_argument("--extra-keys", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    from transformers import AutoTokenizer

    options = {"whitespace": args.whitespace, "key_order": args.key_order, "extra_keys": args.extra_keys}
    bench = Bench(GrammarCompiler(AutoTokenizer.from_pretrained(args.tokenizer), cache_bytes=0), options)
    for case in islice(read_cases(args.cases), args.skip, args.skip + args.limit):
        bench.run(case)
        print(json.dumps(bench.counts), file=sys.stderr)
    num_tokens = max(1, bench.counts["replayed tokens"])
    figures = {
        "opening_ms": {f"p{p}": round(1e3 * np.percentile(bench.opening_s, p), 1) for p in (50, 99, 100)},
        "us_a_token": {name: round(1e6 * seconds / num_tokens) for name, seconds in bench.seconds.items()},
        "time_ratio": round(bench.seconds["budget"] / (bench.seconds["plain"] or 1), 2),
    }
    print(json.dumps({**bench.counts, **figures, "failures": bench.failures}, indent=2, ensure_ascii=False))


if __name__ == "__main__":
    main()
