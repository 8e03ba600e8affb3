"""The flags of `structgen extract`."""

import argparse
import json
import math
from typing import Any

from structgen.cli.messages import delimiter, encoding_name, locale_name, positive, share

_FORMATS = ("jsonl", "csv", "tsv", "xlsx", "parquet", "text", "lines")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="a table or JSON Lines file, a PDF or other document, a folder, or - for stdin")
    add("--schema", metavar="FILE|module:Class", help="a JSON schema file or Pydantic class; a tuned model has its own")
    add("-o", "--output", required=True, metavar="OUT", help="a .jsonl, .csv, .tsv, .xlsx or .parquet file, or -")
    add("--save-text", metavar="FILE", help="write the text that each record's offsets refer to, to a .jsonl file")

    target = parser.add_argument_group("model")
    add = target.add_mutually_exclusive_group().add_argument
    add("--url", help="the server (default: http://127.0.0.1:30000)")
    add("--model", "--model-path", help="load this model, or what `structgen tune` made, and use no server")
    add = target.add_argument
    add("--lora-path", metavar="NAME", help="an adapter that the server has, or with --model an adapter's folder")
    add("--quantization", choices=["fp8", "int8"], help="with --model: fp8 on a GPU, int8 on an x86 CPU")
    add("--api-key", help="the server's key (default: $STRUCTGEN_API_KEY)")
    add("--concurrency", type=positive, default=16, metavar="N", help="requests at a time (default: 16)")
    add("--timeout", type=_seconds, metavar="S", help="fail a document that takes longer, in seconds (default: none)")
    add("--max-new-tokens", type=positive, metavar="N", help="the longest record, in tokens (default: the server's)")
    add("--finish-within-budget", action="store_true", help="close a record that would be cut off, and mark it steered")
    add("--chunk-tokens", type=positive, metavar="N", help="split longer documents (default: what fits the context)")

    add = parser.add_argument_group("prompt").add_argument
    add("--instructions", default="", metavar="TEXT", help="added to the prompt")
    add("--examples", metavar="FILE", help='worked examples, each with a "text" and a "value"')
    add("--shots", type=positive, metavar="K", help="show each document only the K examples that are most like it")
    add("--locale", type=locale_name, metavar="NAME", help="how the texts write dates and numbers, such as en-GB")
    add("--chat-template-kwargs", type=_object, metavar="JSON", help="such as '{\"enable_thinking\": true}'")
    add("--thinking-token-budget", type=_count, metavar="N", help="let the model think first, for at most N tokens")

    add = parser.add_argument_group("input").add_argument
    add("--text-column", default="text", metavar="NAME", help="the column with the document (default: text)")
    add("--id-column", metavar="NAME", help="the column with a unique id (default: id, else the record's number)")
    add("--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="carry these columns into the output")
    add("--format", choices=_FORMATS, help="(default: by name and content)")
    add("--delimiter", type=delimiter, metavar="C", help="between a table's cells (default: comma, ;, tab or |)")
    add(
        "--encoding",
        type=encoding_name,
        metavar="NAME",
        help="(default: by content, with a notice unless it is Unicode)",
    )

    add = parser.add_argument_group("trust").add_argument
    add("--expected", metavar="COLUMN|FILE", help="score against the JSON in a column, or a file of ids and records")
    add("--ignore-case", action="store_true", help="a string that differs from its label only in letter case is right")
    add("--ignore-order", action="store_true", help="a list's items may come in another order than in its label")
    add("--mismatches", metavar="FILE", help="write the values that differ from their labels to a .jsonl, .csv or .tsv")
    add("--min-confidence", type=share, metavar="P", help="flag records with a less certain field for review")
    add("--max-error", type=_rate, metavar="P", help="flag records so that labels prove at most P of the rest wrong")

    add = parser.add_argument_group("trying it out").add_argument
    add("--limit", type=positive, metavar="N", help="extract only the first N rows; a later run goes on from there")
    add("--dry-run", action="store_true", help="count the documents and tokens, time a sample, and write nothing")

    add = parser.add_argument_group("running again").add_mutually_exclusive_group().add_argument
    add("--update", action="store_true", help="accept an edited input: redo edited and failed rows, drop removed ones")
    add("--overwrite", action="store_true", help="extract everything again; only what was reviewed is kept")


def _object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a JSON object, got {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number of 0 or more, got {text!r}")
    return int(text)


def _rate(text: str) -> float:
    if share(text) in (0, 1):
        raise argparse.ArgumentTypeError(f"must be above 0 and below 1, got {text!r}")
    return float(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, got {text!r}")
