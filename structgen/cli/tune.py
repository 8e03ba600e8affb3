"""Train an adapter on labelled documents. Run again after a kill, it goes on from its checkpoint."""

from __future__ import annotations

import argparse
import os
import shlex

from structgen.cli.messages import delimiter, encoding_name, locale_name, positive, say, share
from structgen.client.batch.read.definitions import RECORD_COLUMNS, labelled_rows, load_schema, record_of
from structgen.errors import StructgenError
from structgen.host.torch_defaults import TORCH_DEFAULTS
from structgen.tuning import DEFAULT_BASE, Label

_COULD_NOT_RUN, _INTERRUPTED = 2, 130
_PASSED_ON = ("model", "locale", "chunk_tokens", "epochs", "hold_out", "seed", "device", "revision", "overwrite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("labels", metavar="LABELS", help='a file of rows with a "text" and a "value", as for `extract --examples`')
    add("--schema", required=True, metavar="FILE|module:Class", help="a JSON schema file, or a Pydantic class")
    add("-o", "--output", required=True, metavar="DIR", help="the folder for the adapter")
    add("--overwrite", action="store_true", help="replace the adapter, or another run's checkpoint, in DIR")

    add = parser.add_argument_group("model").add_argument
    add("--model", "--model-path", default=DEFAULT_BASE, help="the base model (default: %(default)s)")
    add("--revision", help="its branch, tag or commit")
    add("--trust-remote-code", action="store_true", help="run the code that comes with it")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")

    add = parser.add_argument_group("labels").add_argument
    add("--text-column", default="text", metavar="NAME", help="the column with the document (default: text)")
    add("--expected", metavar="COLUMN", help="the column with the record (default: value, expected or output)")
    add("--delimiter", type=delimiter, metavar="C", help="between a table's cells (default: comma, ;, tab or |)")
    add("--encoding", type=encoding_name, metavar="NAME", help="(default: by content)")
    add("--locale", type=locale_name, metavar="NAME", help="how the texts write dates and numbers, such as en-GB")

    add = parser.add_argument_group("training").add_argument
    add("--chunk-tokens", type=positive, metavar="N", help="split longer documents, in extraction too (default: 2048)")
    add("--epochs", type=positive, metavar="N", help="passes over the labels (default: 2 to 12, by their length)")
    add("--hold-out", type=share, default=0.1, metavar="P", help="the share of rows to score on (default: 0.1)")
    add("--seed", type=int, default=0, help="(default: 0)")


def run(args: argparse.Namespace) -> int:
    os.environ.update(TORCH_DEFAULTS | dict(os.environ))
    try:
        return _tune(args)
    except StructgenError as error:
        say(f"structgen tune: {error}")
    except OSError as error:
        say(f"structgen tune: cannot write {args.output}: {error}. Run the same command again to go on.")
    except KeyboardInterrupt:
        say("Interrupted. Run the same command again to go on.")
        return _INTERRUPTED
    return _COULD_NOT_RUN


def _tune(args: argparse.Namespace) -> int:
    schema, labels = load_schema(args.schema, say), _labels(args)
    # These take seconds to import, so the files' faults are told first.
    from transformers.utils.logging import disable_progress_bar

    from structgen.training.exam import report
    from structgen.training.tuner import tune

    disable_progress_bar()
    options = {name: getattr(args, name) for name in _PASSED_ON}
    scores = tune(labels, schema, args.output, trust_remote_code=args.trust_remote_code, notify=say, **options)
    say(report(scores), to_stdout=True)
    say(f"Use the adapter with: structgen extract INPUT --model {shlex.quote(args.output)} -o OUT")
    return 0


def _labels(args: argparse.Namespace) -> list[Label]:
    """A row that cannot be read is reported. Those that nobody has labelled yet are only counted."""
    labels, blank = [], 0
    records = [args.expected] if args.expected else RECORD_COLUMNS
    for row in labelled_rows(args.labels, [args.text_column], records, say, args.encoding, args.delimiter):
        if row.expected is None and not row.problem:
            blank += 1
            continue
        try:
            labels.append(Label(row.place, row.text, record_of(row)))
        except ValueError as error:
            say(f"{row.place}: {error}; the row is left out")
    if blank:
        say(f"{blank} row{'s' * (blank != 1)} with no label left out.")
    return labels
