"""What `structgen.tune` gets from a job's train rows, beside a plain PEFT fine-tune on the same rows.

    STRUCTGEN_DATA=... python -m benchmarks.client.tuning --keep runs --plain restaurants bookings pizzas receipts
    STRUCTGEN_DATA=... python -m benchmarks.client.tuning --keep runs --labels 25 restaurants

Both are scored on all the dev rows, as accuracy.py scores. Adapters and records stay in the `--keep` folder, so a
second run goes on or only scores.

The plain fine-tune is the usual recipe: transformers' loss over every token of the label's JSON and the whole
vocabulary, LoRA of rank 16 on all linear layers, three epochs in batches of four, and all the rows, since it holds
none out. It is then decoded under the schema too, so that it loses nothing to broken JSON.
"""

import argparse
import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.client.accuracy import Row, figures, read_lines
from structgen.host.torch_defaults import TORCH_DEFAULTS

_AT_ONCE = 48
_PLAIN_EPOCHS, _PLAIN_BATCH, _PLAIN_RATE = 3, 4, 1.5e-3
_LIMIT = {"max_new_tokens": 400}


def plain_prompt(row: Row) -> str:
    return f"Text: {row['text']}\nJSON:\n"


def tune_plainly(rows: list[Row], model_name: str, folder: Path, seed: int) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.to("cuda" if torch.cuda.is_available() else "cpu").train()
    samples = []
    for row in rows:
        prompt = tokenizer.encode(plain_prompt(row))
        answer = tokenizer.encode(json.dumps(row["expected"], ensure_ascii=False), add_special_tokens=False)
        answer.append(tokenizer.eos_token_id)
        samples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    chance, collate = random.Random(seed), DataCollatorForSeq2Seq(tokenizer)
    order = [sample for _ in range(_PLAIN_EPOCHS) for sample in chance.sample(samples, len(samples))]
    starts = range(0, len(order), _PLAIN_BATCH)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], _PLAIN_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(starts))
    for start in starts:
        model(**collate(order[start : start + _PLAIN_BATCH]).to(model.device)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def plain_records(rows: list[Row], schema: Row, model_name: str, folder: Path) -> list[Row]:
    from structgen import Engine

    with Engine(model_name, lora_paths={"plain": folder}, max_running_requests=_AT_ONCE) as engine:
        replies = engine.generate(
            [plain_prompt(row) for row in rows],
            {"json_schema": schema, "temperature": 0, **_LIMIT},
            lora_path="plain",
            source=[row["text"] for row in rows] if "x-verbatim" in json.dumps(schema) else None,
            return_fields=True,
        )
    return [
        {"value": json.loads(reply["text"]), "fields": reply["meta_info"]["fields"], "error": None}
        if reply["meta_info"]["valid"]
        else {"value": None, "fields": [], "error": "cut off"}
        for reply in replies
    ]


def tuned_records(rows: list[Row], schema: Row, folder: Path) -> list[Row]:
    from structgen import Client, Engine

    with Engine(folder, max_running_requests=_AT_ONCE) as engine, Client(engine, timeout=None) as client:
        texts = [row["text"] for row in rows]
        results = client.extract_many(texts, schema, concurrency=_AT_ONCE, sampling_params=_LIMIT)
        return [{"value": one.value, "fields": one.fields, "error": one.error and str(one.error)} for one in results]


def measure(
    folder: Path, dev: list[Row], schema: Row, train: Callable[[], Any], extract: Callable[[], list[Row]]
) -> Row:
    """The times are those of the whole call, so for `tune` they include its own scoring before and after."""
    times, records = folder.with_suffix(".times.json"), folder.with_suffix(".jsonl")
    if not times.exists():
        wall, cpu = time.perf_counter(), time.process_time()
        train()
        spent = {"minutes": time.perf_counter() - wall, "cpu_minutes": time.process_time() - cpu}
        times.write_text(json.dumps({name: round(seconds / 60, 1) for name, seconds in spent.items()}))
    if not records.exists():
        started, found = time.perf_counter(), extract()
        each = {"seconds": (time.perf_counter() - started) / len(dev)}
        lines = (json.dumps({"id": row["id"], **one, **each}) + "\n" for row, one in zip(dev, found, strict=True))
        records.write_text("".join(lines))
    return {"run": folder.name, **json.loads(times.read_text()), **figures(dev, read_lines(records), schema)}


def run_job(job: Path, args: argparse.Namespace) -> None:
    import structgen

    schema = json.loads((job / "schema.json").read_text(encoding="utf-8"))
    rows, dev = read_lines(job / "train.jsonl")[: args.labels], read_lines(job / "dev.jsonl")
    ours, theirs = (args.keep / f"{job.name}-{len(rows)}-{kind}" for kind in ("tuned", "plain"))
    labels = [(row["text"], row["expected"]) for row in rows]
    runs = [
        (
            ours,
            lambda: structgen.tune(labels, schema, ours, model=args.model, seed=args.seed),
            lambda: tuned_records(dev, schema, ours),
        ),
        (
            theirs,
            lambda: tune_plainly(rows, args.model, theirs, args.seed),
            lambda: plain_records(dev, schema, args.model, theirs),
        ),
    ]
    for folder, train, extract in runs[: 1 + args.plain]:
        print(json.dumps(measure(folder, dev, schema, train, extract)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("jobs", nargs="+", help="names of folders in $STRUCTGEN_DATA/jobs")
    add("--keep", type=Path, required=True, help="the folder for the adapters and records")
    add("--labels", type=int, help="use only the first so many train rows")
    add("--plain", action="store_true", help="run the plain fine-tune too")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.update(TORCH_DEFAULTS | dict(os.environ))
    args.keep.mkdir(parents=True, exist_ok=True)
    for name in args.jobs:
        run_job(Path(os.environ["STRUCTGEN_DATA"], "jobs", name), args)


if __name__ == "__main__":
    main()
