"""Soak a real server on a loopback port with mixed requests, a tenth malformed and a tenth abandoned.

    python -m benchmarks.server.soak [--requests 50000] [--clients 32]      # from the repository's root

One in 200 is a costly kind of `benchmarks.server.hostile` at a usual size. One in 700 is such a kind at or past its
limit, and is dropped after a second. It exits 1 on a wrong reply, a hang, anything not freed, or memory that grows.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import cases, events
from benchmarks.server.calls import Calls
from benchmarks.server.tiny import launch_tiny
from benchmarks.server.usage import MIB, Usage
from tests.server.soak import EXPECTED, held, send_mixed, soak

REQUESTS = 50_000
ROUNDS = 10
SLOTS = 16
# The queue and the KV cache are small enough to overflow.
FLAGS = ["--max-running-requests", str(SLOTS), "--max-total-tokens", "512", "--max-queued-requests", "48"]
MOST_GROWTH = 1.1

_USUAL_EVERY, _EXTREME_EVERY = 200, 700
_DROP_S, _HANG_S = 1, 120
_REST_S = 6  # The processes give freed memory back every five seconds.
_EXTREMES = [
    case
    for case in cases.EXAMPLES + cases.AT_LIMITS
    if case.event is events.nothing and not case.entry and case.name != "sources in flight"  # That one takes 2 GiB.
]


def send(server, number):
    if number % _EXTREME_EVERY == 3:
        return _send_costly(server, _EXTREMES[number // _EXTREME_EVERY % len(_EXTREMES)], _DROP_S)
    if number % _USUAL_EVERY == 2:
        return _send_costly(server, cases.USUAL[number // _USUAL_EVERY % len(cases.USUAL)], _HANG_S)
    return send_mixed(server, number)


def _send_costly(server, case, seconds):
    """The small context and queue refuse some of these. `faults_counted` tells of the replies' validity."""
    with Calls(server, case.requests(), case.in_turn) as calls:
        if not calls.start().wait(seconds) and seconds == _HANG_S:
            return f"{case.name}: hung"
    wrong = [call for call in calls.each if call.status not in (200, 400, 413, 503, "dropped")]
    return f"{case.name}: {wrong[0].status} {wrong[0].start}" if wrong else "costly"


def faults_counted(server):
    """The server's own counts of 500s and of finished replies that were not valid."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [
        f"{name} {labels} is {value:g}"
        for name, labels, value, *_ in (sample for family in families for sample in family.samples)
        if value
        and name.endswith("_total")
        and (labels.get("status") == "500" or ("invalid_replies" in name and labels["outcome"] == "stop"))
    ]


def describe(usage):
    front, core = usage.large_bytes()
    memory = f"first process {front // MIB}, model's {core // MIB}, workers {usage.worker_bytes() // MIB} MiB"
    return f"{memory}; CPU {usage.cpu_seconds():.0f} s"


def run_rounds(server, num_requests, clients):
    """The verdicts, and the memory of all processes at rest after each round."""
    usage, verdicts, memory, began = Usage(server), Counter(), [], time.monotonic()
    print(f"     0 requests: {describe(usage)}")
    for round_number in range(ROUNDS):
        numbers = range(num_requests * round_number // ROUNDS, num_requests * (round_number + 1) // ROUNDS)
        verdicts += soak(server, numbers, clients, send)
        server.wait_idle()
        time.sleep(_REST_S)
        memory.append(usage.total_bytes())
        print(f"{numbers.stop:6} requests: {describe(usage)} in {time.monotonic() - began:.0f} s", flush=True)
    return verdicts, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=REQUESTS)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, launch_tiny(folder, *FLAGS) as server:
        verdicts, memory = run_rounds(server.wait_ready(), args.requests, args.clients)
        faults = [verdict for verdict in verdicts if verdict not in {*EXPECTED, "costly"}] + faults_counted(server)
        faults += [f"{name} is {amount}" for name, amount in held(server).items() if amount]
        state, log = server.state(), server.log()
    growth = max(memory[ROUNDS // 2 + 1 :]) / max(memory[: ROUNDS // 2 + 1])
    print(dict(verdicts), state, f"the last rounds' memory is {growth:.3f} times the earlier ones'", sep="\n")
    if state["free_slots"] != SLOTS:
        faults.append(f"{state['free_slots']} of {SLOTS} slots are free")
    if growth > MOST_GROWTH and args.requests >= REQUESTS:  # A shorter run is still meeting new kinds.
        faults.append("memory grows")
    if "Traceback" in log:
        faults.append(log[log.index("Traceback") :][:4000])
    print("faults:", "\n".join(faults) or "none")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
