"""Fuzzes the readers of regexes, patterns, stops, EBNF, tags, schemas and unfinished JSON, with atheris.

    python -m benchmarks.fuzz.readers [--seconds 120] [--seed 1] [--only schema tag]      # needs structgen[fuzz]

It prints the first input for each place that raises anything but a refusal, and then exits 1. An input that takes
over a minute ends the run.
"""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
import traceback
from collections import Counter

import atheris

with atheris.instrument_imports(include=["structgen_grammars", "structgen.engine.inflight.stops"]):
    from tests.fuzz import targets

_HANG_S = 60


class Campaign:
    """The first byte of an input chooses the reader."""

    def __init__(self, names, seconds):
        self._names = names
        self._deadline = time.process_time() + seconds
        self._runs = Counter()
        self._places = set()
        self._slowest = (0.0, "", "")

    def __call__(self, data):
        name = self._names[data[0] % len(self._names) if data else 0]
        text, started = targets.spell(name, data[1:]), time.process_time()
        try:
            targets.run(name, text)
        except BaseException as error:  # A panic in native code is no Exception.
            self._note(name, text, error)
        self._runs[name] += 1
        self._slowest = max(self._slowest, (time.process_time() - started, name, text))
        if time.process_time() > self._deadline:
            print(f"{len(self._places)} findings in {self._runs.total()} inputs: {dict(self._runs)}")
            print("The slowest took {:.1f} s: {} {!a}".format(*self._slowest), flush=True)
            os._exit(bool(self._places))  # libFuzzer's own limit goes by the clock, not by CPU time.

    def _note(self, name, text, error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = (name, type(error), frame.filename, frame.lineno)
        if place not in self._places:
            self._places.add(place)
            print(f"{name} {text!a}\n    {error!a:.300} at {frame.filename}:{frame.lineno}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="of CPU time")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=targets.TARGETS, default=list(targets.TARGETS))
    args = parser.parse_args()
    faulthandler.enable()
    flags = [f"-seed={args.seed}", f"-timeout={_HANG_S}", "-max_len=96", "-len_control=0", "-verbosity=0"]
    atheris.Setup(
        [sys.argv[0], *flags, f"-artifact_prefix={tempfile.gettempdir()}/"], Campaign(args.only, args.seconds)
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
