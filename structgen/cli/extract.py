"""Turn documents into records under a schema. Run again, it goes on where it stopped."""

from __future__ import annotations

import argparse
import signal
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from structgen.cli.messages import encoding_name, locale_name, positive, say, share

if TYPE_CHECKING:
    from structgen.cli.extract_model import Model
    from structgen.client.batch.job import Job
    from structgen.client.batch.summary import Trust

_SOME_FAILED, _COULD_NOT_RUN, _INTERRUPTED = 1, 2, 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="a JSON Lines, CSV or TSV file, a folder of texts or images, or - for stdin")
    add("--schema", metavar="FILE|module:Class", help="a JSON schema file or Pydantic class; a tuned model has its own")
    add("-o", "--output", required=True, metavar="OUT", help="a .jsonl, .csv or .tsv file, or - for stdout")

    target = parser.add_argument_group("model")
    add = target.add_mutually_exclusive_group().add_argument
    add("--url", help="the server (default: http://127.0.0.1:30000)")
    add("--model", "--model-path", help="load this model, or what `structgen tune` made, and use no server")
    add = target.add_argument
    add("--lora-path", metavar="NAME", help="an adapter that the server has, or with --model an adapter's folder")
    add("--api-key", help="the server's key (default: $STRUCTGEN_API_KEY)")
    add("--concurrency", type=positive, default=16, metavar="N", help="documents at a time (default: 16)")
    add("--max-new-tokens", type=positive, metavar="N", help="the longest record, in tokens (default: the server's)")
    add("--chunk-tokens", type=positive, metavar="N", help="split longer documents (default: what fits the context)")

    add = parser.add_argument_group("prompt").add_argument
    add("--instructions", default="", metavar="TEXT", help="added to the prompt")
    add("--examples", metavar="FILE", help='worked examples, each with a "text" and a "value"')
    add("--shots", type=positive, metavar="K", help="show each document only the K examples that are most like it")
    add("--locale", type=locale_name, metavar="NAME", help="how the texts write dates and numbers, such as en-GB")

    add = parser.add_argument_group("input").add_argument
    add("--text-column", default="text", metavar="NAME", help="the column with the document (default: text)")
    add("--id-column", metavar="NAME", help="the column with a unique id (default: id, else the record's number)")
    add("--format", choices=("jsonl", "csv", "tsv", "text", "lines"), help="(default: by name and content)")
    add("--encoding", type=encoding_name, metavar="NAME", help="(default: UTF-8, UTF-16 or Windows-1252, by content)")

    add = parser.add_argument_group("trust").add_argument
    add("--expected", metavar="COLUMN|FILE", help="score against the JSON in a column, or a file of ids and records")
    add("--ignore-case", action="store_true", help="a string that differs from its label only in letter case is right")
    add("--ignore-order", action="store_true", help="a list's items may come in another order than in its label")
    add("--mismatches", metavar="FILE", help="write the values that differ from their labels to a .jsonl, .csv or .tsv")
    add("--min-confidence", type=share, metavar="P", help="flag records with a less certain field for review")
    add("--max-error", type=_rate, metavar="P", help="flag records so that labels prove at most P of the rest wrong")

    add = parser.add_argument_group("running again").add_mutually_exclusive_group().add_argument
    add("--update", action="store_true", help="accept an edited input: redo edited and failed rows, drop removed ones")
    add("--overwrite", action="store_true", help="extract everything again; only what was reviewed is kept")


def run(args: argparse.Namespace) -> int:
    import sqlite3

    from structgen.client.errors import ClientError

    try:
        with ExitStack() as resources:
            return _extract(args, resources)
    except ClientError as error:
        say(f"structgen extract: {error}")
    except (OSError, sqlite3.Error) as error:
        say(
            f"structgen extract: cannot write {args.output}: {error}. What was finished is kept. {_how_to_resume(args)}"
        )
    except KeyboardInterrupt:
        say(f"Interrupted. {_how_to_resume(args)}")
        return _INTERRUPTED
    return _COULD_NOT_RUN


def _extract(args: argparse.Namespace, resources: ExitStack) -> int:
    import asyncio

    from structgen.cli.extract_model import Model
    from structgen.client.errors import ClientError, InputError, RequestError

    trust, model = _trust(args), Model(args, resources)
    job = _load_job(args, trust, model, resources)
    if model.tuning:
        job.follow(model.tuning)
    # A model loads only if there is work for it, but before anything is discarded in its favour.
    target = model.target if args.overwrite else None
    has_work = job.plan(model.name, update=args.update)
    status = 0
    try:
        if has_work:
            asyncio.run(_run_job(job, target or model.target, args))
    except ClientError as error:
        status = _COULD_NOT_RUN
        say(
            f"structgen extract: stopped: {error}"
            + ("" if isinstance(error, RequestError | InputError) else f"\n{_how_to_resume(args)}")
        )
    except (KeyboardInterrupt, asyncio.CancelledError):
        status = _INTERRUPTED
        say(f"Interrupted. {_how_to_resume(args)}")
    summary = job.finish(trust)
    say("\n".join(summary.lines(job.total, job.reused)))
    if summary.scores.records:
        say(f"Scored {summary.scores.records}:\n{summary.scores.report()}", to_stdout=args.output != "-")
    if trust.mismatches:
        trust.mismatches.write(summary.mismatches)
        say(f"Mismatches in {args.mismatches}: {len(summary.mismatches)}.")
    return status or (_SOME_FAILED if summary.failed else 0)


def _trust(args: argparse.Namespace) -> Trust:
    from structgen.client.batch.summary import Trust
    from structgen.client.batch.write.mismatches import MismatchFile
    from structgen.client.errors import InputError

    if args.mismatches and not args.expected:
        raise InputError("--mismatches needs the labels of --expected")
    if (args.ignore_case or args.ignore_order) and not (args.expected or args.max_error):
        raise InputError("--ignore-case and --ignore-order apply only with --expected or --max-error")
    mismatches = MismatchFile(args.mismatches) if args.mismatches else None
    return Trust(args.min_confidence, args.max_error, args.ignore_case, args.ignore_order, mismatches)


def _load_job(args: argparse.Namespace, trust: Trust, model: Model, resources: ExitStack) -> Job:
    from itertools import chain

    from structgen.client.batch.job import Job
    from structgen.client.batch.read.definitions import load_examples, load_schema
    from structgen.client.batch.read.labels import is_labels_file, load_labels, with_labels
    from structgen.client.batch.read.reading import Reader
    from structgen.client.batch.read.rows import Columns
    from structgen.client.batch.write.formats import format_for
    from structgen.client.batch.write.output import OutputFile, own_files
    from structgen.client.errors import InputError
    from structgen.client.extract.extraction import ExtractOptions
    from structgen.client.extract.schemas import Schema

    labels_file = args.expected if args.expected and is_labels_file(args.expected, args.input) else None
    sources = (args.input, args.schema, args.examples, labels_file)
    read = [Path(name).resolve() for name in sources if name and name != "-"]
    if any(path in read for path in own_files(args.output)):
        raise InputError(f"writing {args.output} would destroy a file that this command reads; choose another output")
    own = {*read, *own_files(args.output)}
    if trust.mismatches:
        if trust.mismatches.path.resolve() in own:
            raise InputError(f"--mismatches {args.mismatches} is a file that this command reads or writes")
        own.add(trust.mismatches.path.resolve())
    if not (args.schema or model.tuning):
        raise InputError("--schema is needed, unless the model is one that `structgen tune` made")
    schema = model.tuning.schema if not args.schema and model.tuning else load_schema(args.schema)
    output_format = format_for(args.output, Schema(schema), trust.first_threshold)
    columns = Columns(args.text_column, args.id_column, None if labels_file else args.expected)
    options = ExtractOptions(
        instructions=args.instructions,
        examples=load_examples(args.examples, columns, say) if args.examples else [],
        shots=args.shots,
        locale=args.locale,
        sampling_params={"max_new_tokens": args.max_new_tokens},
        chunk_tokens=args.chunk_tokens,
        lora_path=args.lora_path,
    )
    rows = Reader(columns, say, args.format, args.encoding, skip=own).rows(args.input)
    if labels_file:
        rows = with_labels(rows, load_labels(labels_file, args.id_column, say), say)
    first = next(rows, None)  # Before any file is made, in case the input cannot be read at all.
    if first is None:
        raise InputError(f"{'standard input' if args.input == '-' else args.input} holds no documents")
    output = resources.enter_context(closing(OutputFile(args.output, output_format, overwrite=args.overwrite)))
    job = Job(output, schema, options, say)
    job.load(chain([first], rows))
    return job


async def _run_job(job: Job, target: Any, args: argparse.Namespace) -> None:
    import asyncio
    from contextlib import suppress

    from structgen.client.async_client import AsyncClient

    task = asyncio.current_task()
    assert task is not None
    with suppress(NotImplementedError, RuntimeError):  # Windows, or not the main thread.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with AsyncClient(target, api_key=args.api_key) as client:
        await job.run(client, args.concurrency)


def _how_to_resume(args: argparse.Namespace) -> str:
    if args.overwrite:
        return "If any record was extracted, run the command again without --overwrite to go on."
    return "Run the same command again to go on."


def _rate(text: str) -> float:
    if share(text) in (0, 1):
        raise argparse.ArgumentTypeError(f"must be above 0 and below 1, got {text!r}")
    return float(text)
