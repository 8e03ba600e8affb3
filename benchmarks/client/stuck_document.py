"""What `structgen extract` keeps when its first document never ends and it is killed, against a mock server.

python -m benchmarks.client.stuck_document [--rows N ...] [--peer CHECKOUT]      # from the repository's root

Each run is killed with SIGKILL once the server has had no request for a while. The peer is another checkout, such as
that of the last release. Linux only.
"""

import argparse
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.client.command import Command
from tests.client.fake_server import FakeServer, document_of, echo

QUIET_S = 10
STUCK = "This one never ends."


def killed_run(checkout, rows, *, is_stuck):
    """The records in the state after the kill, the peak resident megabytes and the CPU seconds."""
    last_request = None

    def answer(body):
        nonlocal last_request
        last_request = time.monotonic()
        return server.stall() if is_stuck and document_of(body) == STUCK else echo(body)

    server = FakeServer(answer, keep_requests=False)
    with server.serving() as url, tempfile.TemporaryDirectory() as folder:
        command = Command(Path(folder), url)
        with Path(folder, "in.jsonl").open("w") as file:
            texts = (f"Document {n}. " * 20 if n else STUCK for n in range(rows))
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
        arguments = [sys.executable, "-m", "structgen.cli.main", "extract", *command.arguments()]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        process = subprocess.Popen(arguments, cwd=checkout, env=environment, stderr=subprocess.DEVNULL)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            # The peak that wait4 gives would count this process's memory too.
            if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kb = int(peak[1])
            time.sleep(0.05)
            if is_stuck and last_request and time.monotonic() - last_request > QUIET_S:
                os.kill(process.pid, signal.SIGKILL)
        process.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
        with closing(sqlite3.connect(f"{command.output}.state")) as db:
            (stored,) = db.execute("SELECT count(*) FROM results WHERE status = 'done'").fetchone()
    return stored, peak_kb / 2**10, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--peer", type=Path)
    args = parser.parse_args()
    checkouts = {"this": Path.cwd()} | ({"peer": args.peer} if args.peer else {})
    cases = [(args.rows[0], False), *((rows, True) for rows in args.rows)]
    for name, checkout in checkouts.items():
        first_mb = None
        for rows, is_stuck in cases:
            stored, peak_mb, cpu_s = killed_run(checkout, rows, is_stuck=is_stuck)
            first_mb = first_mb or peak_mb
            print(
                f"{name}, {rows} rows, {'the first' if is_stuck else 'none'} stuck: {stored} stored, "
                f"{peak_mb:.1f} MB ({peak_mb / first_mb:.2f}x), {cpu_s:.1f} s of CPU",
                flush=True,
            )


if __name__ == "__main__":
    main()
