"""Measures the whole engine over HTTP. docs/performance.md says what each measure is and how to run it."""

import argparse
import os
import shlex
import tempfile
from pathlib import Path

from benchmarks.engine import beside, measures, peers
from benchmarks.engine.servers import SHAPES, Launcher, write_shape
from benchmarks.engine.workloads import Workloads

MEASURES = {
    "transformers": peers.against_transformers,
    "llama-server": peers.against_llama_server,
    "floor": measures.over_memory_floor,
    "restaurants": measures.restaurants_over_free_text,
    "maskbench": measures.maskbench_over_free_text,
    "deterministic": measures.deterministic_cost,
    "concurrency": measures.by_concurrency,
    "memory": measures.memory_level,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--model", required=True, help=f"a model, or random weights shaped as {' or '.join(SHAPES)}")
    parser.add_argument("--tokenizer", help="for a shape: a folder with Llama 3's tokenizer")
    parser.add_argument("--clients", type=int, nargs="+", default=[16], help="requests in flight; a run for each")
    parser.add_argument("--rounds", type=int, default=8, help="requests for each client")
    parser.add_argument("--turns", type=int, default=1, help="runs of each side, in turn, so that drift hits both")
    parser.add_argument("--llama-server", default="http://127.0.0.1:30001", help="where llama-server listens")
    parser.add_argument("--plot", type=Path, default=Path("throughput.svg"), help="what `concurrency` writes")
    parser.add_argument("--flags", type=shlex.split, default=[], help="further flags for `structgen serve`")
    parser.add_argument("--beside", type=lambda path: Path(path).resolve(), help="another checkout to compare with")
    args = parser.parse_args()
    known = beside.MEASURES if args.beside else MEASURES
    if not known.keys() >= set(args.measures):
        parser.error(f"--beside goes with {', '.join(known)}")
    if not os.environ.get("STRUCTGEN_DATA"):
        parser.error("STRUCTGEN_DATA must name the folder that holds restaurants.jsonl and maskbench.jsonl.xz")
    args.dummy = args.model in SHAPES
    if args.dummy and not args.tokenizer:
        parser.error("a shape needs --tokenizer")

    with tempfile.TemporaryDirectory() as folder:
        if args.dummy:
            args.model = write_shape(args.model, args.tokenizer, folder)
            args.flags += ["--load-format", "dummy"]
        workloads = Workloads(Path(os.environ["STRUCTGEN_DATA"]), args.model, greedy=not args.dummy)
        with Launcher(args.model, args.flags) as launcher:
            launcher.start()
            launcher.start(checkout=args.beside)
            if "deterministic" in args.measures:
                launcher.start(measures.DETERMINISTIC)
            for name in args.measures:
                print(f"== {name}", flush=True)
                known[name](launcher, workloads, args)


main()
