"""The three measurements. Each prints a row for a case, and yields the case's name if it misses a bar."""

import time
from collections import Counter

from benchmarks.server.calls import Calls
from benchmarks.server.probes import Probes
from benchmarks.server.usage import MIB, Peak

MOST_WAIT = 10  # Times the calm worst.
MOST_BYTES = 400 * MIB
MOST_REFUSAL_S = 2
MOST_GROWTH = 20  # For ten times the size. A square would give a hundred.

_CALM_S = 8
_LEAST_CPU_S, _LEAST_BYTES = 0.05, 16 * MIB  # Less is lost in the clock's ticks and the allocator's slack.


def calm_worsts(stage):
    """The worst waits of the request and of /health with no hostile request, for a case's `compiles`."""
    stage.set_for()
    worsts = {}
    for compiles, name in ((False, "a 2-token request"), (True, "one with a new schema")):
        with Probes(stage.server, compiles) as probes:
            time.sleep(_CALM_S)
        worsts[compiles] = request_s, health_s = probes.request.worst_s, probes.health.worst_s
        print(f"calm worst: {name} {request_s * 1e3:.1f} ms, /health {health_s * 1e3:.1f} ms", flush=True)
    return worsts


def neighbours(stage, cases, calm, most_bytes=None):
    print(f"{'':28}{'request':>17}{'/health':>17}{'memory':>10}{'reply':>9}{'took':>8}  status")
    for case in cases:
        stage.set_for(case)
        requests, server = case.requests(), stage.server
        with Probes(server, case.compiles) as probes, Peak(stage.usage) as peak:
            with Calls(server, requests, case.in_turn) as calls, case.event(server):
                calls.start().wait(case.watch_s)
            recovered = stage.recovers()
            time.sleep(0.2)  # Freeing what a request held can stall too.
        waits = [probes.request, probes.health]
        ratios = [each.worst_s / calm_s for each, calm_s in zip(waits, calm[case.compiles], strict=True)]
        cells = "".join(f"{w.worst_s * 1e3:7.0f} ms{ratio:6.1f}x" for w, ratio in zip(waits, ratios, strict=True))
        cells += f"{peak.added_bytes / MIB:6.0f} MiB{sum(call.num_bytes for call in calls.each) / 1e6:6.0f} MB"
        cells += f"{(sum if case.in_turn else max)(call.seconds for call in calls.each):6.1f} s"
        misses = {
            "request's wait": ratios[0] > MOST_WAIT,
            "/health's wait": ratios[1] > MOST_WAIT,
            "neighbour refused": any(each.num_failed for each in waits),
            "memory": most_bytes and peak.added_bytes > most_bytes,
            "no recovery": not recovered,
        }
        yield from _row(case, cells, calls.each, misses, also_right=["dropped"])


def refusals(stage, cases):
    """The last of a case's requests is the one too many."""
    print(f"{'':28}{'took':>9}{'memory':>10}  status")
    for case in cases:
        stage.set_for(case)
        *filling, last = case.requests()
        with Calls(stage.server, filling) as others:
            others.start().wait(case.fill_s)
            with Peak(stage.usage) as peak, Calls(stage.server, [last]) as calls:
                calls.start().wait(10 * MOST_REFUSAL_S)
        [call] = calls.each
        misses = {
            "slow": call.seconds > MOST_REFUSAL_S,
            "memory": peak.added_bytes > MOST_BYTES,
            "flag not named": case.flag.encode() not in call.start,
            "no Retry-After": call.status == 503 and b"retry-after" not in call.start.lower(),
            "no recovery": not stage.recovers(),
        }
        yield from _row(case, f"{call.seconds:7.2f} s{peak.added_bytes / MIB:6.0f} MiB", [call], misses)


def growth(stage, cases):
    print(f"{'':28}{'size':>10}{'CPU time':>25}{'memory':>25}  status")
    for case in cases:
        stage.set_for(case)
        sent, seconds, added = [], [], []
        with Peak(stage.usage) as peak:
            for requests in (case.requests(), case.requests(10)):
                before_s = stage.usage.cpu_seconds()
                with Calls(stage.server, requests) as calls:
                    calls.start().wait(120)
                sent += calls.each
                seconds.append(stage.usage.cpu_seconds() - before_s)
                added.append(peak.added_bytes)
        cpu, memory = seconds[1] / max(seconds[0], _LEAST_CPU_S), added[1] / max(added[0], _LEAST_BYTES)
        cells = f"{case.size:10}{seconds[0]:7.2f} to{seconds[1]:6.2f} s{cpu:6.1f}x"
        cells += f"{added[0] / MIB:6.0f} to{added[1] / MIB:5.0f} MiB{memory:6.1f}x"
        misses = {"CPU time": cpu > MOST_GROWTH, "memory": memory > MOST_GROWTH, "no recovery": not stage.recovers()}
        yield from _row(case, cells, sent, misses)


def _row(case, cells, calls, misses, also_right=()):
    wrong = [call for call in calls if call.status not in (*case.statuses, *also_right)]
    missed = [name for name, is_missed in {"status": wrong, **misses}.items() if is_missed]
    counts = Counter(call.status for call in calls)
    statuses = ", ".join(f"{count} of {status}" if len(calls) > 1 else str(status) for status, count in counts.items())
    print(f"{case.name:28}{cells}  {statuses}" + (f"  MISSED: {', '.join(missed)}" if missed else ""), flush=True)
    if wrong:
        print("   ", wrong[0].start.partition(b"\r\n\r\n")[2][:200].decode(errors="replace"))
    if missed:
        yield case.name
