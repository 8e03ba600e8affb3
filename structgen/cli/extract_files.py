"""The files of `structgen extract`: checking their names, and reading them into a job."""

from __future__ import annotations

import argparse
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

from structgen.cli.extract_model import Model
from structgen.cli.messages import say
from structgen.client.batch.job import Job
from structgen.client.batch.read.definitions import load_examples, load_schema
from structgen.client.batch.read.labels import is_labels_file, load_labels, with_labels
from structgen.client.batch.read.reading import Reader
from structgen.client.batch.read.rows import Columns
from structgen.client.batch.summary import Trust
from structgen.client.batch.write.formats import format_for
from structgen.client.batch.write.mismatches import MismatchFile
from structgen.client.batch.write.output import OutputFile, own_files
from structgen.client.errors import InputError
from structgen.client.extract.extraction import ExtractOptions
from structgen.client.extract.schemas import Schema


def trust_of(args: argparse.Namespace) -> Trust:
    """How the records are to be scored and flagged."""
    if args.mismatches and not args.expected:
        raise InputError("--mismatches needs the labels of --expected")
    if (args.ignore_case or args.ignore_order) and not (args.expected or args.max_error):
        raise InputError("--ignore-case and --ignore-order apply only with --expected or --max-error")
    mismatches = MismatchFile(args.mismatches) if args.mismatches else None
    return Trust(args.min_confidence, args.max_error, args.ignore_case, args.ignore_order, mismatches)


def load_job(args: argparse.Namespace, trust: Trust, model: Model, resources: ExitStack) -> Job:
    """The job with its input read, ready to be planned."""
    labels_file = args.expected if args.expected and is_labels_file(args.expected, args.input) else None
    own = _own_files(args, trust, labels_file)
    if not (args.schema or model.tuning):
        raise InputError("--schema is needed, unless the model is one that `structgen tune` made")
    schema = model.tuning.schema if not args.schema and model.tuning else load_schema(args.schema, say)
    output_format = format_for(args.output, Schema(schema), trust.first_threshold, args.keep)
    columns = Columns(args.text_column, args.id_column, None if labels_file else args.expected, tuple(args.keep))
    options = _options(args, columns)
    rows = Reader(columns, say, args.format, args.encoding, skip=own, delimiter=args.delimiter).rows(args.input)
    if labels_file:
        rows = with_labels(rows, load_labels(labels_file, args.id_column, say, args.encoding), say)
    first = next(rows, None)  # Before any file is made, in case the input cannot be read at all.
    if first is None:
        raise InputError(f"{'standard input' if args.input == '-' else args.input} holds no documents")
    tuning = model.tuning  # Asks the server now, since reading the whole input can take long.
    output = OutputFile(args.output, output_format, overwrite=args.overwrite, is_dry_run=args.dry_run)
    resources.enter_context(closing(output))
    for notice in output.notices:
        say(notice)
    job = Job(output, schema, options, say)
    job.load(chain([first], rows), update=args.update)
    if tuning:
        job.follow(tuning)
    return job


def _own_files(args: argparse.Namespace, trust: Trust, labels_file: str | None) -> set[Path]:
    """All that the command reads or writes, none of which is a document. Raises if one would be both."""
    sources = (args.input, args.schema, args.examples, labels_file)
    read = [Path(name).resolve() for name in sources if name and name != "-"]
    if any(path in read for path in own_files(args.output)):
        raise InputError(f"writing {args.output} would destroy a file that this command reads; choose another output")
    own = {*read, *own_files(args.output)}
    if trust.mismatches:
        if trust.mismatches.path.resolve() in own:
            raise InputError(f"--mismatches {args.mismatches} is a file that this command reads or writes")
        own.add(trust.mismatches.path.resolve())
    if args.save_text:
        if Path(args.save_text).resolve() in own:
            raise InputError(f"--save-text {args.save_text} is a file that this command reads or writes")
        own.add(Path(args.save_text).resolve())
    return own


def _options(args: argparse.Namespace, columns: Columns) -> ExtractOptions:
    limits: dict[str, Any] = {"max_new_tokens": args.max_new_tokens}
    if args.finish_within_budget:  # A state holds the limits, and those from before this flag must stay equal.
        limits["finish_within_budget"] = True
    return ExtractOptions(
        instructions=args.instructions,
        examples=load_examples(args.examples, columns, say, args.encoding) if args.examples else [],
        shots=args.shots,
        locale=args.locale,
        sampling_params=limits,
        chunk_tokens=args.chunk_tokens,
        lora_path=args.lora_path,
        chat_template_kwargs=args.chat_template_kwargs or None,
        thinking_token_budget=args.thinking_token_budget,
    )
