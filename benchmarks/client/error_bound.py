"""How often the bound of `--max-error` fails, and how many records it keeps.

    python -m benchmarks.client.error_bound simulate
    STRUCTGEN_DATA=... python -m benchmarks.client.error_bound real runs/bookings-200-tuned.jsonl bookings

`simulate` draws jobs whose true error rate is known at every confidence. The bound fails where more than `--max-error`
of a job's unflagged records are wrong.

`real` takes the records of a job's dev rows, as tuning.py and accuracy.py keep them. Again and again it labels a random
part of the rows, and judges the threshold on the others. A small rest can be over the bound by chance while the whole
job is under it, so both are counted.
"""

import argparse
import json
import math
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.client.accuracy import read_lines
from structgen import ClientError, Result, bound_errors
from structgen.client.batch.comparing import Comparison
from structgen.client.batch.records import Record
from structgen.client.batch.thresholds import candidates, lowest_proved
from structgen.client.extract.schemas import Schema
from structgen.client.seen import seen_digest

Outcome = tuple[float, bool]  # A record's confidence, and whether it is right.
ScoredRow = tuple[float, bool, str]  # The same, and its text.
FAILED = -1.0  # As a confidence: no threshold keeps a failed record.

# Each maps a uniform number and the bound to a record's confidence and its chance of being wrong.
CASES: dict[str, Callable[[float, float], tuple[float, float]]] = {
    "errors at low confidence": lambda u, bound: (u, 0.6 * (1 - u) ** 4),
    "a fifth of the bound throughout": lambda u, bound: (u, bound / 5),
    "just above the bound throughout": lambda u, bound: (u, 1.1 * bound),
    "crossing the bound slowly": lambda u, bound: (u, bound * (1.6 - u)),
    "the surest are often wrong": lambda u, bound: (u, 3 * bound if u > 0.8 else bound / 2 if u > 0.3 else 2 * bound),
    "three tied confidences": lambda u, bound: (1.0, bound / 5) if u > 0.4 else (0.9 if u > 0.2 else 0.5, 4 * bound),
    "one confidence, just above the bound": lambda u, bound: (1.0, 1.1 * bound),
}


def trial(outcomes: list[Outcome], labels: int, max_error: float) -> tuple[list[bool], list[bool]]:
    """Label the first records. Returns whether each unflagged record is right, for the labelled and the others."""
    labelled, others = outcomes[:labels], outcomes[labels:]
    proved = lowest_proved(candidates([c for c, _ in outcomes if c != FAILED], labelled), max_error)
    threshold = proved.threshold if proved else math.inf
    return [ok for c, ok in labelled if c >= threshold], [ok for c, ok in others if c >= threshold]


def is_over(kept: list[bool], max_error: float) -> bool:
    return kept.count(False) > max_error * len(kept)


def percent(part: float, whole: float) -> float | None:
    return round(100 * part / whole, 1) if whole else None


def simulate(case: str, jobs: int, rows: int, labels: int, max_error: float, seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    failed = kept = 0
    for _ in range(jobs):
        records = (CASES[case](rng.random(), max_error) for _ in range(rows))
        labelled, others = trial([(c, rng.random() >= risk) for c, risk in records], labels, max_error)
        failed += is_over(labelled + others, max_error)
        kept += len(labelled) + len(others)
    return {"case": case, "jobs": jobs, "failed_%": percent(failed, jobs), "kept_%": percent(kept, jobs * rows)}


def read_rows(args: argparse.Namespace) -> list[ScoredRow]:
    """The dev rows of a job, but for any whose text is also a train row's."""
    folder = Path(os.environ.get("STRUCTGEN_DATA", ""), "jobs", args.job)
    schema = Schema((folder / "schema.json").read_text(encoding="utf-8"))
    comparison = Comparison(schema, ignore_case=args.ignore_case, ignore_order=args.ignore_order)
    seen = {seen_digest(row["text"]) for row in read_lines(folder / "train.jsonl")}
    dev = {row["id"]: row for row in read_lines(folder / "dev.jsonl")}
    rows = []
    for line in read_lines(args.records):
        record, row = Record(line["id"], line["value"], line["fields"], line["error"]), dev[line["id"]]
        if seen_digest(row["text"]) not in seen:
            is_right = all(mark.is_right for mark in comparison.marks(record, row["expected"]))
            rows.append((FAILED if record.error else record.confidence, is_right, row["text"]))
    return rows


def real_trial(rows: list[ScoredRow], labels: int, max_error: float) -> tuple[list[bool], list[bool]]:
    """As `trial`, through `bound_errors`, which also knows of repeated texts."""
    results = [Result(error=ClientError("failed")) if c == FAILED else c for c, _, _ in rows]
    verdicts = [is_right if number < labels else None for number, (_, is_right, _) in enumerate(rows)]
    threshold = bound_errors(results, verdicts, max_error, texts=[text for _, _, text in rows]).threshold
    return [ok for c, ok, _ in rows[:labels] if c >= threshold], [ok for c, ok, _ in rows[labels:] if c >= threshold]


def most_kept(rows: list[ScoredRow], max_error: float) -> int:
    """How many records the best threshold keeps, chosen with every label known and no proof."""
    choices = ([ok for c, ok, _ in rows if c >= threshold] for threshold, _, _ in rows if threshold != FAILED)
    return max((len(kept) for kept in choices if not is_over(kept, max_error)), default=0)


def real(rows: list[ScoredRow], samples: int, labels: int, max_error: float, seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    trials = [real_trial(rng.sample(rows, len(rows)), labels, max_error) for _ in range(samples)]
    kept = [is_right for _, others in trials for is_right in others]
    return {
        "max_error": max_error,
        "proved_%": percent(sum(bool(labelled) for labelled, _ in trials), samples),
        "unlabelled_kept_%": percent(len(kept), samples * (len(rows) - labels)),
        "unlabelled_kept_wrong_%": percent(kept.count(False), len(kept)),
        "unlabelled_over_bound_%": percent(sum(is_over(others, max_error) for _, others in trials), samples),
        "job_over_bound_%": percent(sum(is_over(ours + others, max_error) for ours, others in trials), samples),
        "best_threshold_keeps_%": percent(most_kept(rows, max_error), len(rows)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    add = modes.add_parser("simulate").add_argument
    add("--max-error", type=float, default=0.05)
    add("--labels", type=int, default=200)
    add("--jobs", type=int, default=1000, help="of each case")
    add("--rows", type=int, default=2000)
    add("--seed", type=int, default=0)
    add = modes.add_parser("real").add_argument
    add("records", type=Path, help="a .jsonl file in the --keep folder of tuning.py or accuracy.py")
    add("job", help="the name of a folder in $STRUCTGEN_DATA/jobs")
    add("--max-error", type=float, nargs="+", default=[0.05, 0.1, 0.2])
    add("--labels", type=int, help="(default: two thirds of the rows)")
    add("--samples", type=int, default=1000, help="how many random choices of the labelled rows")
    add("--seed", type=int, default=0)
    add("--ignore-case", action="store_true")
    add("--ignore-order", action="store_true")
    args = parser.parse_args()
    if args.mode == "simulate":
        for case in CASES:
            print(json.dumps(simulate(case, args.jobs, args.rows, args.labels, args.max_error, args.seed)), flush=True)
        return
    rows = read_rows(args)
    labels = args.labels or 2 * len(rows) // 3
    if labels >= len(rows):
        parser.error(f"--labels must leave some of the {len(rows)} rows unlabelled")
    wrong = percent(sum(not is_right for _, is_right, _ in rows), len(rows))
    print(json.dumps({"run": args.records.stem, "rows": len(rows), "wrong_%": wrong, "labels": labels}))
    for max_error in args.max_error:
        print(json.dumps(real(rows, args.samples, labels, max_error, args.seed)), flush=True)


if __name__ == "__main__":
    main()
