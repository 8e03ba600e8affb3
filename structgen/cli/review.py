"""Check and correct the records of `structgen extract` on a page in the browser, or export the verdicts as labels."""

from __future__ import annotations

import argparse
import signal
import sqlite3
import sys
import threading
import webbrowser
from contextlib import closing, suppress
from pathlib import Path

from structgen.cli.messages import positive, say
from structgen.client.batch.review.desk import Desk
from structgen.client.batch.review.labels import export, label_lines
from structgen.client.batch.review.server import ReviewServer
from structgen.client.batch.write.output import OutputFile, own_files
from structgen.client.errors import InputError

_COULD_NOT_RUN = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", metavar="OUT", help="the output of `structgen extract`, with its .state file beside it")
    add("--audit", type=positive, metavar="N", help="show N random records, as evidence for `extract --max-error`")
    add("--port", type=_port, help="the page's port on 127.0.0.1 (default: a free one)")
    add("--no-browser", action="store_true", help="print the page's address, and do not open it")
    add("--export", metavar="LABELS", help="open no page; write the reviewed records to a .jsonl file, or - for stdout")


def run(args: argparse.Namespace) -> int:
    try:
        if args.export is not None and (args.audit or args.port):
            raise InputError("--export opens no page, so it does not go with --audit or --port")
        with closing(OutputFile.of_job(args.output)) as output:
            output.catch_up(say)  # The last review may have been killed.
            if args.export is None:
                _review(output, args)
            else:
                _export(output, args)
    except InputError as error:
        say(f"structgen review: {error}")
    except (OSError, sqlite3.OperationalError) as error:
        say(f"structgen review: cannot write: {error}. The verdicts so far are kept; run the command again.")
    except sqlite3.Error as error:
        say(f"structgen review: {args.output}.state is damaged: {error}")
    else:
        return 0
    return _COULD_NOT_RUN


def _export(output: OutputFile, args: argparse.Namespace) -> None:
    if args.export == "-":
        sys.stdout.buffer.writelines(label_lines(output.journal, say))
        return
    if Path(args.export).resolve() in own_files(args.output):
        raise InputError(f"{args.export} is one of the job's own files; name another for the labels")
    if Path(args.export).suffix.lower() not in (".jsonl", ".ndjson", ""):
        raise InputError(f"{args.export}: labels are written as JSON Lines; name a .jsonl file")
    count = export(output.journal, args.export, say)
    say(f"Wrote {count} label{'s' * (count != 1)} to {args.export}, for `structgen tune` or `extract --examples`.")


def _review(output: OutputFile, args: argparse.Namespace) -> None:
    desk = Desk(output, args.output, args.audit, say)
    try:
        server = ReviewServer(desk, args.port or 0)
    except OSError as error:
        raise InputError(f"cannot listen on port {args.port}: {error.strerror}; choose another --port") from None
    with server, suppress(KeyboardInterrupt):
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # The last comes when the terminal is closed; Windows has none.
            signal.signal(getattr(signal, name, signal.SIGTERM), signal.default_int_handler)
        order = "a random sample" if args.audit else "the least sure first"
        say(f"{len(desk)} record{'s' * (len(desk) != 1)} of {args.output}, {order}. Press Ctrl-C when you are done.")
        if awaited := output.journal.verdicts.awaited():
            advice = " Finish it first: they will join the sample, and leave gaps in the audit." * bool(args.audit)
            say(f"The job is not finished; documents without a record are not shown ({awaited}).{advice}")
        print(server.url, flush=True)
        if not args.no_browser:  # With some browsers the call returns only when they end.
            threading.Thread(target=webbrowser.open, args=(server.url,), daemon=True).start()
        server.serve_forever()
    if output.journal.setting("is_behind"):
        with suppress(OSError):  # The terminal may be gone.
            say(f"Writing {args.output} ...")
    output.catch_up(say)
    say(_closing_words(desk.progress(), args))


def _closing_words(progress: dict[str, int], args: argparse.Namespace) -> str:
    total, judged, unbroken = progress["total"], progress["judged"], progress["unbroken"]
    words = f"{judged} of {total} reviewed, and written to {args.output}."
    if not args.audit:
        return words + " To get them as labels, run this command with --export LABELS.jsonl." * bool(judged)
    if unbroken < total:
        words += f" An audit counts up to its first record without a verdict: {unbroken} so far. Run it again to go on."
    return words + " Run `structgen extract` again with --max-error to use the audit." * bool(unbroken)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be a whole number up to 65535, got {text!r}")
    return int(text)
