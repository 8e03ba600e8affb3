"""Field accuracy of `Client.extract_many` on the restaurant texts, and how well confidence tells right from wrong.

    STRUCTGEN_DATA=... python benchmarks/client/accuracy.py --keep runs --rows 1000 plain
    STRUCTGEN_DATA=... python benchmarks/client/accuracy.py --keep runs --rows 200 free plain verbatim examples

Each record is kept in the `--keep` folder under a hash of its prompt and model, so a second run only scores.
"""

import argparse
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from scipy.stats import mannwhitneyu

import structgen
from structgen.client.batch.journal import text_digest
from structgen.client.batch.scoring import compare
from structgen.client.extract.prompt import Prompt
from structgen.client.extract.schemas import Schema
from structgen.engine.config import DEFAULT_MODEL

SETTINGS = ("free", "plain", "verbatim", "examples")
COPIED_FIELDS = ("name", "near")
NUM_EXAMPLES = 5
CONCURRENCY = 32


def extracted(engine, texts, schema, examples):
    with structgen.Client(engine) as client:
        for result in client.extract_many(texts, schema, examples=examples, concurrency=CONCURRENCY):
            yield {"value": result.value, "fields": result.fields, "error": result.error and str(result.error)}


def prompted(engine, texts, schema, examples):
    """The same prompt with no constraint. Whatever lies between the reply's outer braces is read as the record."""
    prompt = Prompt(Schema(schema), "", examples)

    def record(text):
        parameters = {"temperature": 0, "max_new_tokens": 200}
        output = engine.generate(messages=prompt.messages(text), sampling_params=parameters)["text"]
        try:
            return {"value": json.loads(re.search(r"\{.*\}", output, re.DOTALL)[0]), "fields": [], "error": None}
        except (TypeError, ValueError):
            return {"value": None, "fields": [], "error": f"not JSON: {output}"}

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        yield from pool.map(record, texts)


def records_of(setting, rows, schema, examples, args):
    prompt = Prompt(Schema(schema), "", examples).messages("")
    path = args.keep / f"{setting}-{text_digest(json.dumps([args.model, schema, prompt]))[:12]}.jsonl"
    with path.open("a+", encoding="utf-8", buffering=1) as file:
        file.seek(0)
        kept = {record["id"]: record for record in map(json.loads, file)}
        if missing := [row for row in rows if row["id"] not in kept]:
            generate = prompted if setting == "free" else extracted
            records = generate(load(args.model), [row["text"] for row in missing], schema, examples)
            for row, record in zip(missing, records, strict=True):
                kept[row["id"]] = {"id": row["id"], **record}
                print(json.dumps(kept[row["id"]]), file=file)
    return [kept[row["id"]] for row in rows]


@cache
def load(model):
    return structgen.Engine(model, max_running_requests=CONCURRENCY, max_total_tokens=16384)


def report(setting, rows, records, schema):
    right, confidences, absent = {}, {True: [], False: []}, 0
    for row, record in zip(rows, records, strict=True):
        reported = {field["pointer"]: field["confidence"] for field in record["fields"]}
        for pointer, _, is_right in compare(record["value"], row["expected"]):
            right.setdefault(pointer[1:], []).append(is_right and not record["error"])
            confidences[is_right] += [reported[pointer]] if pointer in reported else []
        copied = [(record["value"] or {}).get(name) for name in COPIED_FIELDS]
        absent += sum(isinstance(value, str) and value not in row["text"] for value in copied)
    valid = sum(not record["error"] and not Schema(schema).violations(record["value"]) for record in records)
    marks = [mark for marks in right.values() for mark in marks]
    line = f"{setting}: {valid}/{len(rows)} valid, {sum(marks) / len(marks):.1%} of fields right"
    if all(confidences.values()):
        pairs = len(confidences[True]) * len(confidences[False])
        line += f", AUROC {mannwhitneyu(confidences[True], confidences[False]).statistic / pairs:.3f}"
    print(f"{line}, {absent} of {' and '.join(COPIED_FIELDS)} absent from the text")
    print("  " + ", ".join(f"{name} {sum(marks) / len(marks):.1%}" for name, marks in right.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="+", choices=SETTINGS)
    parser.add_argument("--keep", type=Path, required=True, help="the folder for the records")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first row to score")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()
    if not os.environ.get("STRUCTGEN_DATA"):
        parser.error("STRUCTGEN_DATA must name the folder that holds restaurants.jsonl")
    data = Path(os.environ["STRUCTGEN_DATA"])
    all_rows = [json.loads(line) for line in (data / "restaurants.jsonl").read_text(encoding="utf-8").splitlines()]
    args.keep.mkdir(parents=True, exist_ok=True)
    for setting in args.settings:
        schema = json.loads((data / "restaurants.schema.json").read_text(encoding="utf-8"))
        for name in COPIED_FIELDS if setting == "verbatim" else ():
            schema["properties"][name]["x-verbatim"] = True
        # The examples are the file's last rows, which are then not scored.
        shown = all_rows[-NUM_EXAMPLES:] if setting == "examples" else []
        rows = [row for row in all_rows[args.first : args.first + args.rows] if row not in shown]
        examples = [(row["text"], row["expected"]) for row in shown]
        report(setting, rows, records_of(setting, rows, schema, examples, args), schema)


if __name__ == "__main__":
    main()
