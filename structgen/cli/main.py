"""The `structgen` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from structgen import __version__
from structgen.client.extras import NotInstalledError, needing

_COMMANDS = {
    "serve": "serve a model over HTTP",
    "extract": "turn documents into records that fit a schema",
    "review": "check and correct extracted records in a browser",
    "tune": "train a small model on your labelled documents",
    "check": "say whether schemas and grammars are enforced, with no model",
}
_COULD_NOT_RUN, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = _parse(words)
        if args.command == "extract" and args.model:
            with needing("--model"):  # Now, since the model itself is loaded only after the job's files are made.
                importlib.import_module("structgen.engine")
        return importlib.import_module(f"structgen.cli.{args.command}").run(args)
    except NotInstalledError as error:
        print(f"structgen {words[0]}: {error}", file=sys.stderr)
        return _COULD_NOT_RUN
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="structgen", description="Run a language model so that its output always fits a schema or grammar."
    )
    parser.add_argument("--version", action="version", version=f"structgen {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:  # Import only the command that runs, since imports are slow.
            with needing("this command"):
                importlib.import_module(f"structgen.cli.{name}").add_arguments(command)
    return parser.parse_args(words)


if __name__ == "__main__":
    sys.exit(main())
