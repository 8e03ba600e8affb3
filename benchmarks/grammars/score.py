"""Score mask engines on a file of cases: conformance, random walks, and compile and mask times.

python -m benchmarks.grammars.score CASES --tokenizer FOLDER --engines structgen llguidance --walks 5

A schema passes when it compiles, each token of each valid instance is in its mask, and some token of each invalid
one is not. Times are compared with those of the last engine named, case by case in the same process.
"""

import argparse
import dataclasses
import json
from collections import Counter
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.grammars.cases import read_cases
from benchmarks.grammars.engines import ENGINES, Settings
from benchmarks.grammars.scoring import Score, Scorer
from structgen_grammars.constraint import KEY_ORDERS, WHITESPACE
from structgen_grammars.vocabulary import Vocabulary

_WARM_UP = {"name": "warm-up", "schema": {"uniqueItems": True}, "tests": [{"valid": True, "data": [1, "a"]}]}


def summary(scores: list[Score], baseline: list[Score]) -> dict[str, Any]:
    """An engine's figures, and its times as ratios to the baseline's on what both could do."""
    figures: dict[str, Any] = {
        "schemas": len(scores),
        "passed": sum(score.passed for score in scores),
        "passed_percent": round(100 * sum(score.passed for score in scores) / len(scores), 2),
        "refused": sum(score.refusal is not None for score in scores),
        "rejected_a_valid_instance": sum(bool(score.rejected_valid) for score in scores),
        "accepted_an_invalid_instance": {s.name: s.accepted_invalid for s in scores if s.accepted_invalid},
        "walks": Counter(outcome for score in scores for outcome in score.walks),
    }
    pairs = [
        (ours, theirs) for ours, theirs in zip(scores, baseline, strict=True) if ours.compile_s and theirs.compile_s
    ]
    for percentile in (50, 99) if pairs else ():
        ours, theirs = np.percentile([(a.compile_s, b.compile_s) for a, b in pairs], percentile, axis=0)
        figures[f"compile_p{percentile}"] = {"ms": round(1e3 * ours, 2), "ratio": round(ours / theirs, 2)}
    if masks := [(*a.mask_s[test], b.mask_s[test][1]) for a, b in pairs for test in a.mask_s.keys() & b.mask_s.keys()]:
        count, ours, theirs = np.sum(masks, axis=0)
        figures["mask_mean"] = {
            "us": round(1e6 * ours / count, 1),
            "ratio": round(ours / theirs, 2),
            "masks": int(count),
        }
    return figures


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases")
    parser.add_argument("--tokenizer", required=True, help="a transformers tokenizer's name or folder")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["structgen"])
    parser.add_argument("--whitespace", choices=WHITESPACE, default="flexible")
    parser.add_argument("--key-order", choices=KEY_ORDERS, default="schema")
    parser.add_argument("--extra-keys", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--walks", type=int, default=0, help="random walks for each schema")
    parser.add_argument("--limit", type=int, help="use only the first so many cases")
    parser.add_argument("--details", default="/dev/null", help="a JSON Lines file for each case's score")
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    settings = Settings(args.whitespace, args.key_order, args.extra_keys)
    engines = {name: ENGINES[name](tokenizer, settings) for name in args.engines}
    separators = (",", ":") if args.whitespace == "compact" else (", ", ": ")
    scorer = Scorer(Vocabulary.from_tokenizer(tokenizer), args.walks, separators)
    scores: dict[str, list[Score]] = {name: [] for name in engines}
    for engine in engines.values():
        scorer.score(engine, _WARM_UP)
    with open(args.details, "w", buffering=1) as details:
        for case in islice(read_cases(args.cases), args.limit):
            for name, engine in engines.items():
                scores[name].append(scorer.score(engine, case))
                print(json.dumps({"engine": name, **dataclasses.asdict(scores[name][-1])}), file=details)
    print(json.dumps({name: summary(found, scores[args.engines[-1]]) for name, found in scores.items()}, indent=2))


if __name__ == "__main__":
    main()
