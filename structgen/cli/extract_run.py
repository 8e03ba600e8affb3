"""One run of `structgen extract`, from its arguments to its summary and exit status."""

from __future__ import annotations

import argparse
import asyncio
import signal
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from structgen.cli.extract_files import load_job, trust_of
from structgen.cli.extract_model import Model
from structgen.cli.messages import say
from structgen.client.batch.dry_run import dry_run
from structgen.client.batch.job import Job
from structgen.client.batch.job_client import JobClient
from structgen.client.batch.summary import Trust
from structgen.client.errors import ClientError, InputError, OtherModelError, RequestError

T = TypeVar("T")

_SOME_FAILED, _COULD_NOT_RUN, _INTERRUPTED = 1, 2, 130


def run_job(args: argparse.Namespace) -> int:
    try:
        with ExitStack() as resources:
            trust, model = trust_of(args), Model(args, resources)
            job = load_job(args, trust, model, resources)
            texts = job.texts_file(args.save_text) if args.save_text else None
            if args.overwrite:  # A model loads only if there is work for it, but before anything is discarded for it.
                _ = model.access
            job.plan(model.name, update=args.update, limit=args.limit)
            if args.dry_run:
                return _dry_run(job, model)
            status = _extract(job, model, trust, args)
            if texts:
                texts.write()
            return status
    except ClientError as error:
        say(f"structgen extract: {error}")
    except (OSError, sqlite3.Error) as error:
        kept = f"What was finished is kept. {_how_to_resume(args)}"
        say(f"structgen extract: cannot write {args.output}: {error}. {kept}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        say("Interrupted." if args.dry_run else f"Interrupted. {_how_to_resume(args)}")
        return _INTERRUPTED
    return _COULD_NOT_RUN


def _extract(job: Job, model: Model, trust: Trust, args: argparse.Namespace) -> int:
    job.begin()
    status = 0
    try:
        if job.workload.documents:
            _with_client(job, model, job.run)
    except ClientError as error:
        status = _COULD_NOT_RUN
        may_pass = not isinstance(error, RequestError | InputError | OtherModelError)
        say(f"structgen extract: stopped: {error}" + f"\n{_how_to_resume(args)}" * may_pass)
    except (KeyboardInterrupt, asyncio.CancelledError):
        status = _INTERRUPTED
        say(f"Interrupted. {_how_to_resume(args)}")
    summary = job.finish(trust)
    say("\n".join(summary.lines(job.total, job.reused)))
    if steered := job.count_steered():
        say(f"{steered} steered: closed early to fit the token limit, so some values may be cut short or fillers.")
    if summary.scores.records:
        say(f"Scored {summary.scores.records}:\n{summary.scores.report()}", to_stdout=args.output != "-")
    if trust.mismatches:
        trust.mismatches.write(summary.mismatches)
        say(f"Mismatches in {args.mismatches}: {len(summary.mismatches)}.")
    return status or (_SOME_FAILED if summary.failed else 0)


def _dry_run(job: Job, model: Model) -> int:
    problems = [f"{entry.row.place}: {entry.row.problem}" for entry in job.pending() if entry.row.problem]
    left = job.workload.documents
    counts = f"{job.reused:,} stored already, {len(problems):,} that cannot be read, {left:,} to extract"
    lines = [f"{job.total:,} row{'s' * (job.total != 1)}: {counts}."]
    lines += _with_client(job, model, partial(dry_run, job)) if left else []
    lines += [f"The first row that cannot be read is {first}" for first in problems[:1]]
    say("\n".join([*lines, "Nothing was written."]), to_stdout=True)
    return 0


def _with_client(job: Job, model: Model, use: Callable[[JobClient], Awaitable[T]]) -> T:
    access = model.access

    async def main() -> T:
        task = asyncio.current_task()
        assert task is not None
        with suppress(NotImplementedError, RuntimeError):  # Windows, or not the main thread.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with job.client(access) as client:
            return await use(client)

    return asyncio.run(main())


def _how_to_resume(args: argparse.Namespace) -> str:
    if args.overwrite:
        return "If any record was extracted, run the command again without --overwrite to go on."
    return "Run the same command again to go on."
