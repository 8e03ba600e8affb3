"""How right the records of `Client.extract_many` are on labelled jobs, and how well confidence tells right from wrong.

    STRUCTGEN_DATA=... python benchmarks/client/accuracy.py --keep runs restaurants bookings pizzas
    STRUCTGEN_DATA=... python benchmarks/client/accuracy.py --keep runs --quote --shots 5 receipts

A job is a folder of $STRUCTGEN_DATA/jobs with `schema.json`, `train.jsonl` and `dev.jsonl`, whose lines are
`{"id", "text", "expected"}`. Each record is kept in the `--keep` folder, so a second run goes on or only scores.
Use a new folder after changing the client.

F1 is over the values that are not null, each with its path. The order of list items does not count, nor do a string's
letter case, spaces and punctuation. A failed record has no values. The AUROC is over all reported fields, nulls too.
"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jsonpointer import escape, resolve_pointer
from scipy.stats import mannwhitneyu

Row = dict[str, Any]


def comparable(value: Any) -> Any:
    """A value without what the score ignores."""
    match value:
        case dict():
            return {key: comparable(value[key]) for key in sorted(value) if value[key] not in (None, [])}
        case list():
            return sorted((comparable(item) for item in value), key=json.dumps)
        case str():
            return "".join(char for char in value.casefold() if char.isalnum())
        case bool() | None:
            return value
    return float(value)


def facts(value: Any, path: tuple[str, ...] = ()) -> Counter[tuple[tuple[str, ...], Any]]:
    """Each value that is not null, with the keys that lead to it."""
    if isinstance(value, dict):
        return sum((facts(inner, (*path, key)) for key, inner in value.items()), Counter())
    if isinstance(value, list):
        return sum((facts(item, path) for item in value), Counter())
    return Counter() if value is None else Counter([(path, comparable(value))])


def verdicts(value: Any, expected: Any, pointer: str = "") -> Iterator[tuple[str, bool]]:
    """Whether each leaf is right. A list's item is held against the most alike expected item that is still free."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            wanted = expected.get(key) if isinstance(expected, dict) else ...
            yield from verdicts(inner, wanted, f"{pointer}/{escape(key)}")
    elif isinstance(value, list) and value:
        free = list(expected) if isinstance(expected, list) else []
        for index, item in enumerate(value):
            shared = [(facts(item) & facts(other)).total() for other in free]
            wanted = free.pop(shared.index(max(shared))) if any(shared) else ...
            yield from verdicts(item, wanted, f"{pointer}/{index}")
    else:
        yield pointer, expected is not ... and facts(value) == facts(expected)


def figures(rows: list[Row], records: list[Row], schema: dict[str, Any]) -> dict[str, Any]:
    dates = [name for name, node in schema["properties"].items() if node.get("format") == "date"]
    hits = values = whole = 0
    dates_right: list[bool] = []
    confidences: dict[bool, list[float]] = {True: [], False: []}
    for row, record in zip(rows, records, strict=True):
        value, expected = record["value"], row["expected"]
        found, wanted = facts(value), facts(expected)
        hits += (found & wanted).total()
        values += found.total() + wanted.total()
        whole += comparable(value) == comparable(expected)
        dates_right += [(value or {}).get(name) == expected[name] for name in dates if expected[name]]
        is_right = dict(verdicts(value, expected))
        for report in record["fields"]:
            is_rightly_left_out = resolve_pointer(expected, report["pointer"], None) in (None, [])
            confidences[is_right.get(report["pointer"], is_rightly_left_out)].append(report["confidence"])
    result = {
        "rows": len(rows),
        "failed": sum(bool(record["error"]) for record in records),
        "F1": round(200 * hits / max(values, 1), 1),
        "records_right_%": round(100 * whole / len(rows), 1),
    }
    if dates_right:
        result["dates_right_%"] = round(100 * sum(dates_right) / len(dates_right), 1)
    if pairs := len(confidences[True]) * len(confidences[False]):
        result["AUROC"] = round(float(mannwhitneyu(confidences[True], confidences[False]).statistic) / pairs, 3)
    return result | {"records_a_second": round(len(rows) / sum(record["seconds"] for record in records), 3)}


def read_lines(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def run_job(client: Any, model: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    schema = json.loads((folder / "schema.json").read_text(encoding="utf-8"))
    for node in schema["properties"].values() if args.quote else ():
        if "string" in node.get("type", ()) and not {"format", "pattern"} & node.keys():
            node["x-verbatim"] = "words"
    rows = read_lines(folder / f"{args.split}.jsonl")[args.first : args.first + args.rows]
    chosen = {"shots": args.shots, "chunk_tokens": args.chunk_tokens, "locale": args.locale}
    options = {name: value for name, value in chosen.items() if value}
    settings = [f"{name}={value}" for name, value in options.items()] + ["quote"] * args.quote
    settings += [args.quantization] if args.quantization else []
    path = args.keep / f"{'-'.join([folder.name, args.split, Path(model).name, *settings])}.jsonl"
    if args.shots:
        labelled = read_lines(folder / "train.jsonl")
        options["examples"] = [(row["text"], row["expected"]) for row in labelled if row not in rows]

    with path.open("a", encoding="utf-8", buffering=1) as file:
        kept = {record["id"]: record for record in read_lines(path)}
        missing = [row for row in rows if row["id"] not in kept]
        limit = {"max_new_tokens": args.max_new_tokens}
        texts = [row["text"] for row in missing]
        clock = time.perf_counter()
        results = client.extract_many(texts, schema, concurrency=args.concurrency, sampling_params=limit, **options)
        for row, result in zip(missing, results, strict=True):
            before, clock = clock, time.perf_counter()
            kept[row["id"]] = {
                "id": row["id"],
                "value": result.value,
                "fields": result.fields,
                "error": result.error and str(result.error),
                "seconds": clock - before,
            }
            print(json.dumps(kept[row["id"]], ensure_ascii=False), file=file)
    return {"run": path.stem, **figures(rows, [kept[row["id"]] for row in rows], schema)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("jobs", nargs="+", help="names of folders in $STRUCTGEN_DATA/jobs")
    add("--keep", type=Path, required=True, help="the folder for the records")
    add("--split", choices=("train", "dev"), default="dev")
    add("--rows", type=int, default=60)
    add("--first", type=int, default=0, help="the first row to score, from 0")
    add("--shots", type=int, help="show this many of the nearest train rows, never one that is scored")
    add("--chunk-tokens", type=int)
    add("--locale")
    add("--quote", action="store_true", help="make each top-level string with no format or pattern a Quote")
    add("--max-new-tokens", type=int, default=400)
    add("--concurrency", type=int, default=32)
    add("--quantization", choices=("int8", "fp8"), help="of the model that is loaded here")
    add("--client", metavar="FOLDER", help="import structgen from here, to measure another release")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="load this model here")
    add("--url", help="use this server")
    args = parser.parse_args()
    folders = [Path(os.environ.get("STRUCTGEN_DATA", ""), "jobs", name) for name in args.jobs]
    for folder in folders:
        if not folder.is_dir():
            parser.error(f"{folder} is no job's folder; STRUCTGEN_DATA must name the folder that holds jobs/")
    args.keep.mkdir(parents=True, exist_ok=True)
    if args.client:
        sys.path.insert(0, args.client)
    import structgen

    with ExitStack() as stack:
        launch = {"max_running_requests": args.concurrency}
        launch |= {"quantization": args.quantization} if args.quantization else {}
        target = args.url or stack.enter_context(structgen.Engine(args.model, **launch))
        client = stack.enter_context(structgen.Client(target, timeout=None))
        for folder in folders:
            print(json.dumps(run_job(client, client.model_info()["model_path"], folder, args)), flush=True)


if __name__ == "__main__":
    main()
