"""Peak memory of `structgen extract` and of `Client.extract_many` against a mock server, by the number of rows.

python -m benchmarks.client.memory [ROWS ...]      # from the repository's root; default 10000 100000
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.client.command import Command
from tests.client.fake_server import SCHEMA, FakeServer

LIBRARY_RUN = """
import json, sys
from structgen import Client
texts = (json.loads(line)["text"] for line in open(sys.argv[2]))
with Client(sys.argv[1]) as client:
    sys.exit(any(result.error for result in client.extract_many(texts, json.loads(sys.argv[3]))))
"""


def measure(arguments):
    """The peak resident megabytes and the CPU seconds of a Python process."""
    process = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"the run failed with status {process.returncode}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), usage.ru_utime + usage.ru_stime


def main():
    baseline = {}
    for rows in map(int, sys.argv[1:] or (10_000, 100_000)):
        with FakeServer(keep_requests=False).serving() as url, tempfile.TemporaryDirectory() as folder:
            command, source = Command(Path(folder), url), Path(folder, "in.jsonl")
            with source.open("w") as file:  # Row by row, since a child's peak counts this process's memory too.
                file.writelines(json.dumps({"id": n, "text": f"Document {n}. " * 20}) + "\n" for n in range(rows))
            runs = {
                "structgen extract": ["-m", "structgen.cli.main", "extract", *command.arguments()],
                "Client.extract_many": ["-c", LIBRARY_RUN, url, str(source), json.dumps(SCHEMA)],
            }
            for name, arguments in runs.items():
                peak_mb, cpu_s = measure(arguments)
                ratio = peak_mb / baseline.setdefault(name, peak_mb)
                print(
                    f"{name}, {rows} rows: {peak_mb:.1f} MB ({ratio:.2f}x), {1000 * cpu_s / rows:.1f} ms of CPU a row"
                )


if __name__ == "__main__":
    main()
