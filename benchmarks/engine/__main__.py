"""Measures the whole engine over HTTP. docs/performance.md says what each measure is and how to run it."""

import argparse
import os
import shlex
import tempfile
from pathlib import Path

from benchmarks.engine import beside, documents, measures, peers
from benchmarks.engine.servers import SHAPES, Launcher, write_shape
from benchmarks.engine.workloads import Workloads

MEASURES = {
    "transformers": peers.against_transformers,
    "prompts": peers.prompts_against_transformers,
    "llama-server": peers.against_llama_server,
    "floor": measures.over_memory_floor,
    "restaurants": measures.restaurants_over_free_text,
    "maskbench": measures.maskbench_over_free_text,
    "deterministic": measures.deterministic_cost,
    "concurrency": measures.by_concurrency,
    "drafts": documents.with_and_without_drafts,
    "memory": measures.memory_level,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES | beside.MEASURES)
    parser.add_argument("--model", required=True, help=f"a model, or random weights shaped as {' or '.join(SHAPES)}")
    parser.add_argument("--tokenizer", help="for a shape: a folder with Llama 3's tokenizer")
    parser.add_argument("--clients", type=int, nargs="+", default=[16], help="requests in flight; a run for each")
    parser.add_argument("--rounds", type=int, default=8, help="requests for each client")
    parser.add_argument("--turns", type=int, default=1, help="runs of each side, in turn, so that drift hits both")
    parser.add_argument("--jobs", nargs="+", default=documents.JOBS, help="for `documents` and `drafts`")
    parser.add_argument("--warm-up", type=int, default=100, help="the least `train` rows that those two start with")
    parser.add_argument("--processes", type=int, nargs="+", default=[1], help="of the client, for `extract-many`")
    parser.add_argument("--steer", action="store_true", help="make the model write the jobs' expected records")
    parser.add_argument("--llama-server", default="http://127.0.0.1:30001", help="where llama-server listens")
    parser.add_argument("--plot", type=Path, default=Path("throughput.svg"), help="what `concurrency` writes")
    parser.add_argument("--flags", type=shlex.split, default=[], help="further flags for `structgen serve`")
    parser.add_argument("--beside", type=lambda path: Path(path).resolve(), help="another checkout to compare with")
    parser.add_argument(
        "--variant", action="append", dest="variants", metavar="FLAGS",
        help="with --beside: flags for a server of this checkout alone, as --variant='--quantization fp8'; repeatable",
    )  # fmt: skip
    args = parser.parse_args()
    if args.variants and (not args.beside or "documents" in args.measures):
        parser.error("--variant goes with --beside, and not with documents")
    args.variants = args.variants or [""]
    known = beside.MEASURES if args.beside else MEASURES
    if not known.keys() >= set(args.measures):
        parser.error(f"{'with' if args.beside else 'without'} --beside, the measures are {', '.join(known)}")
    on_jobs = {"documents", "drafts"}.intersection(args.measures)
    if args.steer and on_jobs != set(args.measures):
        parser.error("--steer goes with documents and drafts alone")
    if not os.environ.get("STRUCTGEN_DATA"):
        parser.error("STRUCTGEN_DATA must name the folder that holds restaurants.jsonl, maskbench.jsonl.xz and jobs/")
    args.dummy = args.model in SHAPES
    if args.dummy and not args.tokenizer:
        parser.error("a shape needs --tokenizer")

    with tempfile.TemporaryDirectory() as folder:
        if args.dummy:
            args.flags += write_shape(args.model, args.tokenizer, folder)
            args.model = folder
        data = Path(os.environ["STRUCTGEN_DATA"])
        workloads = Workloads(data, args.model, greedy=not args.dummy)
        args.jobs = documents.read_jobs(data, args.jobs if on_jobs else [])
        if args.steer:
            args.flags += documents.steering_flags(args.jobs, workloads.tokenizer, folder)
        with Launcher(args.model, args.flags) as launcher:
            for variant in args.variants:
                launcher.start(*shlex.split(variant))
            launcher.start(checkout=args.beside)
            if "deterministic" in args.measures:
                launcher.start(measures.DETERMINISTIC)
            if "drafts" in args.measures:
                launcher.start(documents.NO_DRAFTS)
            for name in args.measures:
                print(f"== {name}", flush=True)
                known[name](launcher, workloads, args)


main()
