"""Score mask engines on a file of cases: conformance, random walks, and compile and mask times.

python -m benchmarks.grammars.score CASES --tokenizer FOLDER --engines structgen llguidance --walks 5

A schema passes when it compiles, each token of each valid instance is in its mask, and some token of each invalid
one is not. Times are compared with those of the last engine named, case by case in the same process.

Each score is added to `--details` at once. Cases that the file has are not scored again, and the summary is of all of
them. So a run can be resumed, and runs with the same options and different ranges can share one file.
"""

import argparse
import gc
import json
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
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
        "bad_walks": [score.name for score in scores if score.bad_walks],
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
    parser.add_argument("--start", type=int, default=0, help="pass over the first so many cases")
    parser.add_argument("--limit", type=int, help="use only the first so many cases")
    parser.add_argument("--details", type=Path, default=Path("/dev/null"), help="a JSON Lines file of the scores")
    return parser.parse_args()


def _read_details(path: Path) -> dict[str, dict[int, Score]]:
    """Each engine's scores, by the index of the case. A line that an ended run left unfinished is passed over."""
    scores: dict[str, dict[int, Score]] = defaultdict(dict)
    for line in path.read_text().splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):
            fields = json.loads(line)
            engine, index = fields.pop("engine"), fields.pop("index")
            scores[engine][index] = Score(**fields | {"mask_s": {int(k): v for k, v in fields["mask_s"].items()}})
    return scores


def main() -> None:
    args = _arguments()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    settings = Settings(args.whitespace, args.key_order, args.extra_keys)
    engines = {name: ENGINES[name](tokenizer, settings) for name in args.engines}
    separators = (",", ":") if args.whitespace == "compact" else (", ", ": ")
    scorer = Scorer(Vocabulary.from_tokenizer(tokenizer), args.walks, separators)
    for engine in engines.values():
        scorer.score(engine, _WARM_UP)
    gc.freeze()  # Otherwise each full collection goes through transformers' objects, on some case's clock.
    scores = _read_details(args.details)
    with args.details.open("a", buffering=1) as details:
        print(file=details)
        for index, case in enumerate(read_cases(args.cases, args.start, args.limit), args.start):
            for name, engine in engines.items():
                if index not in scores[name]:
                    score = scores[name][index] = scorer.score(engine, case)
                    print(json.dumps({"engine": name, "index": index, **vars(score)}), file=details)
    scores |= _read_details(args.details)
    done = sorted(set.intersection(*(set(scores[name]) for name in engines)))
    found = {name: [scores[name][index] for index in done] for name in engines}
    print(json.dumps({name: summary(found[name], found[args.engines[-1]]) for name in engines}, indent=2))


if __name__ == "__main__":
    main()
