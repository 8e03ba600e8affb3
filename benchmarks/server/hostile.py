"""What one request costs the others, on a real server on a loopback port. Linux only. It exits 1 on a miss.

    python -m benchmarks.server.hostile [TABLE ...] [--only NAME ...] [--beside TREE]      # from the repository's root

examples  Requests and faults that hurt 7c64b10. Beside each, a 2-token request and /health may wait ten times their
          calm worst, and the server's processes may grow by 400 MiB. A long request is watched, and then dropped.
limits    Each kind of request at its default limit. The same waits are allowed, and the memory is only reported.
refusals  Just past each limit: the right status and flag, within 2 s and 400 MiB.
growth    From a usual size to ten times it, CPU time and memory may grow twenty times.
streams   20 hostile schemas and stop patterns beside 8 streams, whose p99 gap may grow under three times.

All but the last run on a tiny model.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
from pathlib import Path

from benchmarks.server import cases, streams, tables
from benchmarks.server.stage import Stage
from tests.models_used import SMOL

CASES = {"examples": cases.EXAMPLES, "limits": cases.AT_LIMITS, "refusals": cases.PAST_LIMITS, "growth": cases.USUAL}
TABLES = [*CASES, "streams"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="all of them, unless some are named")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the cases whose names hold one of these")
    parser.add_argument("--beside", type=Path, metavar="TREE", help="run the examples on this checkout too")
    parser.add_argument("--model", help="for `streams`, which is then the default table: an id, or tiny")
    parser.add_argument("--rounds", type=int, help="likewise (default: 3)")
    args = parser.parse_args()
    args.tables = args.tables or (["streams"] if args.model or args.rounds else list(CASES) if args.only else TABLES)
    for table in set(args.tables).difference(TABLES):
        parser.error(f"{table} is not a table; choose from {', '.join(TABLES)}")
    for name in args.only or ():
        if not any(chosen(table, [name]) for table in args.tables):
            parser.error(f"no case of {', '.join(args.tables)} has {name!r} in its name")
    if args.beside and not (args.beside / "structgen").is_dir():
        parser.error(f"{args.beside} is not a checkout of structgen")
    return args


def chosen(table, names):
    return [case for case in CASES.get(table, ()) if not names or any(name in case.name for name in names)]


def run_tables(stage, wanted, names):
    """Give the misses."""
    calm = functools.cache(lambda: tables.calm_worsts(stage))
    measures = {
        "examples": lambda some: tables.neighbours(stage, some, calm(), tables.MOST_BYTES),
        "limits": lambda some: tables.neighbours(stage, some, calm()),
        "refusals": lambda some: tables.refusals(stage, some),
        "growth": lambda some: tables.growth(stage, some),
    }
    misses = []
    with contextlib.closing(stage):
        for table in wanted:
            if some := chosen(table, names):
                print(f"\n{table}, {stage.checkout or 'here'}")
                misses += [f"{table}: {name}" for name in measures[table](some)]
    return misses


def main():
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        misses = run_tables(Stage(folder), args.tables, args.only)
        if args.beside:
            run_tables(Stage(folder, args.beside.resolve()), ["examples"], args.only)
        if "streams" in args.tables:
            print("\nstreams")
            misses += streams.report(folder, args.model or SMOL, args.rounds or 3)
    print("\nmissed:", "; ".join(misses) or "nothing")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
