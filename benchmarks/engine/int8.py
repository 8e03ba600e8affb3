"""--quantization int8 on a CPU, against float32 and against llama-server with Q8_0 weights.

    STRUCTGEN_DATA=... python -m benchmarks.engine.int8 --beside RELEASED --llama-server PROGRAM --gguf Q8_0.gguf

All sides get the same prompts for each job's dev rows, greedy, by turns. A job is a folder of $STRUCTGEN_DATA/jobs, and
F1 is that of benchmarks/client/accuracy.py. Memory is the peak over a server's whole life, summed over its processes:
resident, and proportional, which splits a shared page among the processes that have it.
"""

import argparse
import json
import os
import shlex
import socket
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.client.accuracy import facts, read_lines
from benchmarks.engine.servers import Endpoint, Server
from benchmarks.engine.workloads import RECORD_TOKENS, Workloads, count_valid, parsed
from structgen.host.cores import usable_cores

_ROWS_A_TURN = {"receipts": 16, "restaurants": 32}
_SAMPLING_S = 1.0


class Structgen(Server):
    def extract(self, prompts, schema, clients, max_tokens=RECORD_TOKENS):
        params = {"json_schema": json.dumps(schema), "temperature": 0, "max_new_tokens": max_tokens}
        run = self.run([{"text": prompt, "sampling_params": params} for prompt in prompts], clients)
        return [reply["text"] for reply in run.replies], run.seconds


class LlamaServer(Endpoint):
    def __init__(self, program, gguf, slots):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}")
        flags = {"--model": gguf, "--port": port, "--parallel": slots, "--ctx-size": 2048 * slots, "-t": usable_cores()}
        command = [program, "--log-disable", *(str(word) for flag in flags.items() for word in flag)]
        self.process = subprocess.Popen(command)

    def wait_ready(self):
        while self.process.poll() is None:
            with suppress(OSError):
                if self.call("/health").get("status") == "ok":
                    return
            time.sleep(0.2)
        raise SystemExit("llama-server did not start")

    def extract(self, prompts, schema, clients, max_tokens=RECORD_TOKENS):
        settings = {"json_schema": schema, "temperature": 0, "n_predict": max_tokens, "cache_prompt": True}
        run = self.run([{"prompt": prompt, **settings} for prompt in prompts], clients, "/completion")
        return [reply["content"] for reply in run.replies], run.seconds


class PeakMemory:
    """Follows a process and its descendants."""

    def __init__(self, pid):
        self.resident = self.proportional = 0
        threading.Thread(target=self._follow, args=(psutil.Process(pid),), daemon=True).start()

    def _follow(self, parent):
        while parent.is_running():
            with suppress(psutil.Error):
                sizes = [process.memory_full_info() for process in (parent, *parent.children(recursive=True))]
                self.resident = max(self.resident, sum(size.rss for size in sizes))
                self.proportional = max(self.proportional, sum(size.pss for size in sizes))
            time.sleep(_SAMPLING_S)


def f1(rows, texts):
    pairs = [(facts(parsed(text)), facts(row["expected"])) for row, text in zip(rows, texts, strict=True)]
    hits = sum((found & wanted).total() for found, wanted in pairs)
    return 200 * hits / sum(found.total() + wanted.total() for found, wanted in pairs)


def run_job(sides, workloads, folder, args):
    schema = json.loads((folder / "schema.json").read_text(encoding="utf-8"))
    count = args.rows or _ROWS_A_TURN.get(folder.name, args.clients)
    rows = read_lines(folder / f"{args.split}.jsonl")[: count * args.turns]
    prompts = [workloads.prompt(row["text"], schema) for row in rows]
    # This puts the job's instructions in each side's cache. llama-server has one for each slot.
    warm_up = [workloads.prompt(f"Text {number}", schema) for number in range(args.clients)]
    for side in sides.values():
        side.extract(warm_up, schema, args.clients, max_tokens=8)

    texts, seconds = defaultdict(list), defaultdict(list)
    for turn, start in enumerate(range(0, len(rows), count)):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            written, spent = sides[name].extract(prompts[start : start + count], schema, args.clients)
            texts[name] += written
            seconds[name].append(spent)

    print(f"{folder.name}: {len(rows)} rows, {args.clients} at a time")
    for name in sides:
        line = f"  {name}: {len(rows) / sum(seconds[name]):.2f} records/s, F1 {f1(rows, texts[name]):.1f}"
        line += f", {count_valid(schema, texts[name])} valid"
        if name != "int8":
            turns = " ".join(
                f"{theirs / ours:.2f}" for theirs, ours in zip(seconds[name], seconds["int8"], strict=True)
            )
            line += f"; int8 is {sum(seconds[name]) / sum(seconds['int8']):.2f}x as fast, by turn {turns}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("jobs", nargs="*", default=list(_ROWS_A_TURN), help="names of folders in $STRUCTGEN_DATA/jobs")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--beside", type=lambda path: Path(path).resolve(), help="the checkout that serves float32, if not this one")
    add("--llama-server", metavar="PROGRAM", help="built for this processor")
    add("--gguf", help="the model in Q8_0, for llama-server")
    add("--split", choices=("train", "dev"), default="dev")
    add("--clients", type=int, default=16, help="requests in flight, and llama-server's slots")
    add("--rows", type=int, help="rows in a turn")
    add("--turns", type=int, default=3)
    add("--flags", type=shlex.split, default=[], help="further flags for the int8 server")
    add("--fp8", action="store_true", help="add a server with a GPU's FP8 rounding of weights and KV, for its F1")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    if not os.environ.get("STRUCTGEN_DATA"):
        parser.error("STRUCTGEN_DATA must name the folder that holds jobs/")
    data = Path(os.environ["STRUCTGEN_DATA"])
    workloads = Workloads(data, args.model, greedy=True)

    with ExitStack() as stack:
        sides, peaks = {}, {}

        def keep(name, server):
            stack.callback(server.process.wait)
            stack.callback(server.process.terminate)
            sides[name], peaks[name] = server, PeakMemory(server.process.pid)

        keep("int8", Structgen(args.model, ["--device", "cpu", "--quantization", "int8", *args.flags]))
        keep("float32", Structgen(args.model, ["--device", "cpu"], args.beside))
        if args.fp8:
            keep(
                "fp8",
                Structgen(args.model, ["--device", "cpu", "--quantization", "fp8", "--kv-cache-dtype", "fp8_e4m3"]),
            )
        if args.llama_server:
            keep("llama-server", LlamaServer(args.llama_server, args.gguf, args.clients))
        for side in sides.values():
            side.wait_ready()
        for job in args.jobs:
            run_job(sides, workloads, data / "jobs" / job, args)

    print("peak memory, resident and proportional")
    for name, peak in peaks.items():
        shares = f"{peaks['int8'].resident / peak.resident:.2f}x, {peaks['int8'].proportional / peak.proportional:.2f}x"
        line = f"  {name}: {peak.resident / 1e9:.2f} GB, {peak.proportional / 1e9:.2f} GB"
        print(line if name == "int8" else f"{line}; int8 takes {shares}")


if __name__ == "__main__":
    main()
