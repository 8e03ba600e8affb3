"""Peak memory and CPU time of reading and of writing each format of table, beside pandas on the same rows.

python -m benchmarks.client.table_memory [ROWS ...]      # from the repository's root; default 5000 50000
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.client.memory import measure

TEXTS = """
import random, sys
path, rows = sys.argv[1], int(sys.argv[2])
texts = (random.Random(n).randbytes(500).hex(" ", 4) for n in range(rows))
"""
WRITE = """
from structgen.client.batch.records import Record
from structgen.client.batch.write.formats import TypedTable
from structgen.client.extract.schemas import Schema
table = TypedTable(Schema({"properties": {"text": {"type": "string"}}}), None, path[path.rindex("."):])
with open(path, "wb") as file:
    table.write(file, (Record(n, {"text": text}) for n, text in enumerate(texts)), has_verdicts=False)
"""
WRITE_CSV = """
import gzip
with gzip.open(path, "wt", compresslevel=1) as file:
    file.write("id,text\\n")
    file.writelines(f"{n},{text}\\n" for n, text in enumerate(texts))
"""
READ = """
from structgen.client.batch.read.reading import Reader
from structgen.client.batch.read.rows import Columns
assert sum(not row.problem for row in Reader(Columns(), print).rows(path)) == rows
"""
PEERS = {".parquet": "read_parquet", ".xlsx": "read_excel", ".csv.gz": "read_csv"}


def main():
    baseline = {}
    for rows in sys.argv[1:] or ("5000", "50000"):
        for suffix, peer in PEERS.items():
            runs = {
                "write": WRITE_CSV if suffix == ".csv.gz" else WRITE,
                "read": READ,
                "pandas read": f"import pandas; assert len(pandas.{peer}(path)) == rows",
            }
            with tempfile.TemporaryDirectory() as folder:
                for name, code in runs.items():
                    peak_mb, cpu_s = measure(["-c", TEXTS + code, str(Path(folder, "rows" + suffix)), rows])
                    ratio = peak_mb / baseline.setdefault((suffix, name), peak_mb)
                    if code is not WRITE_CSV:
                        print(f"{name} {suffix}, {rows} rows: {peak_mb:.0f} MB ({ratio:.2f}x), {cpu_s:.1f} s of CPU")


if __name__ == "__main__":
    main()
