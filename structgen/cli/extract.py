"""Turn documents into records under a schema. Run again, it goes on where it stopped."""

from __future__ import annotations

import argparse

from structgen.cli.extract_flags import add_arguments

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    from structgen.cli.extract_run import run_job  # Only now, so that --help and a wrong flag are answered at once.

    return run_job(args)
