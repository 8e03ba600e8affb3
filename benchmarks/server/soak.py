"""Soak a real server on a loopback port with mixed requests, a tenth malformed and a tenth abandoned.

    python -m benchmarks.server.soak [--requests 10000] [--clients 32]      # from the repository's root

It prints the memory of the server's processes as it goes, and exits 1 on a wrong reply or a slot or page not freed.
"""

import argparse
import sys
import tempfile
from collections import Counter

import psutil
from transformers import AutoTokenizer, LlamaConfig

from tests.models_used import SMOL
from tests.server.launched import LaunchedServer
from tests.server.soak import EXPECTED, soak

ROUNDS = 10
SLOTS = 16


def launch_tiny(folder, *flags):
    """A server of a two-layer Llama with random weights, whose steps are quick enough to strain the rest."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    LlamaConfig(vocab_size=len(tokenizer), **shape, **ids).save_pretrained(folder)
    return LaunchedServer(folder, "--load-format", "dummy", "--random-seed", "0", *flags)


def usage(server):
    front, core = psutil.Process(server.process.pid), server.core()
    parts = {"front end": [front], "core": [core], "compilers": [c for c in server.children() if c != core]}
    megabytes = (f"{name} {sum(p.memory_info().rss for p in group) >> 20} MB" for name, group in parts.items())
    front_s, core_s = (sum(process.cpu_times()[:2]) for process in (front, core))
    return f"{', '.join(megabytes)}; CPU {front_s:.1f} s front end, {core_s:.1f} s core"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    flags = ["--max-running-requests", str(SLOTS), "--max-total-tokens", "384", "--max-queued-requests", "20"]
    verdicts = Counter()
    with tempfile.TemporaryDirectory() as folder, launch_tiny(folder, *flags) as server:
        print(f"     0 requests: {usage(server.wait_ready())}")
        for round_number in range(ROUNDS):
            numbers = range(args.requests * round_number // ROUNDS, args.requests * (round_number + 1) // ROUNDS)
            verdicts += soak(server, numbers, args.clients)
            server.wait_idle()
            print(f"{numbers.stop:6} requests: {usage(server)}", flush=True)
        state, log = server.state(), server.log()
    print(dict(verdicts), state, sep="\n")
    if "Traceback" in log:
        print(log[log.index("Traceback") :][:4000])
    return int(not verdicts.keys() <= EXPECTED or state["free_slots"] != SLOTS or "Traceback" in log)


if __name__ == "__main__":
    sys.exit(main())
