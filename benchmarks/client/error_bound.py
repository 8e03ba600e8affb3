"""How often the bound of `--max-error` fails, and how many records it keeps.

    python benchmarks/client/error_bound.py simulate
    STRUCTGEN_DATA=... python benchmarks/client/error_bound.py real runs/restaurants-dev-MODEL.jsonl restaurants

`simulate` draws jobs whose true error rate is known at every confidence. The bound fails where more than `--max-error`
of a job's unflagged records are wrong.

`real` takes the records that accuracy.py kept, and the job's folder in $STRUCTGEN_DATA/jobs. It labels a random part of
the rows, and judges the threshold on the others. A small rest can be over the bound by chance while the whole job is
under it, so both are counted.
"""

import argparse
import json
import math
import os
import random
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from structgen.client.batch.comparing import Comparison
from structgen.client.batch.records import Record
from structgen.client.batch.thresholds import candidates, lowest_proved
from structgen.client.extract.schemas import Schema

Outcome = tuple[float, bool]  # A record's confidence, and whether it is right.
FAILED = -1.0  # As a confidence: no threshold keeps a failed record.

# Each maps a uniform number and the bound to a record's confidence and its chance of being wrong.
CASES: dict[str, Callable[[float, float], tuple[float, float]]] = {
    "errors at low confidence": lambda u, bound: (u, 0.6 * (1 - u) ** 4),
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


def read_outcomes(args: argparse.Namespace) -> list[Outcome]:
    folder = Path(os.environ.get("STRUCTGEN_DATA", ""), "jobs", args.job)
    schema = Schema((folder / "schema.json").read_text(encoding="utf-8"))
    comparison = Comparison(schema, ignore_case=args.ignore_case, ignore_order=args.ignore_order)
    with (folder / f"{args.split}.jsonl").open(encoding="utf-8") as file:
        labels = {row["id"]: row["expected"] for row in map(json.loads, file)}
    with args.records.open(encoding="utf-8") as file:
        records = [Record(row["id"], row["value"], row["fields"], row["error"]) for row in map(json.loads, file)]
    return [
        (
            FAILED if record.error else record.confidence,
            all(m.is_right for m in comparison.marks(record, labels[record.id])),
        )
        for record in records
    ]


def real(outcomes: list[Outcome], splits: int, labels: int, max_error: float, seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    trials = [trial(rng.sample(outcomes, len(outcomes)), labels, max_error) for _ in range(splits)]
    kept = [is_right for _, others in trials for is_right in others]
    return {
        "splits": splits,
        "proved_%": percent(sum(bool(labelled) for labelled, _ in trials), splits),
        "others_kept_%": percent(len(kept), splits * (len(outcomes) - labels)),
        "others_kept_wrong_%": percent(kept.count(False), len(kept)),
        "others_over_bound_%": percent(sum(is_over(others, max_error) for _, others in trials), splits),
        "job_over_bound_%": percent(sum(is_over(ours + others, max_error) for ours, others in trials), splits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    simulated, kept = modes.add_parser("simulate"), modes.add_parser("real")
    for mode in (simulated, kept):
        mode.add_argument("--max-error", type=float, default=0.05)
        mode.add_argument("--labels", type=int, default=200)
        mode.add_argument("--seed", type=int, default=0)
    simulated.add_argument("--jobs", type=int, default=1000, help="of each case")
    simulated.add_argument("--rows", type=int, default=2000)
    add = kept.add_argument
    add("records", type=Path, help="a file in accuracy.py's --keep folder")
    add("job", help="the name of a folder in $STRUCTGEN_DATA/jobs")
    add("--split", choices=("train", "dev"), default="dev")
    add("--splits", type=int, default=1000, help="how many random choices of the labelled rows")
    add("--ignore-case", action="store_true")
    add("--ignore-order", action="store_true")
    args = parser.parse_args()
    if args.mode == "simulate":
        for case in CASES:
            print(json.dumps(simulate(case, args.jobs, args.rows, args.labels, args.max_error, args.seed)), flush=True)
        return
    outcomes = read_outcomes(args)
    if args.labels >= len(outcomes):
        parser.error(f"--labels must leave some of the {len(outcomes)} rows unlabelled")
    wrong = round(100 * fmean(not is_right for _, is_right in outcomes), 1)
    print(json.dumps({"rows": len(outcomes), "wrong_%": wrong, "labels": args.labels, "max_error": args.max_error}))
    for splits in (1, args.splits):
        print(json.dumps(real(outcomes, splits, args.labels, args.max_error, args.seed)))


if __name__ == "__main__":
    main()
