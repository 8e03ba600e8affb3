"""This checkout against another one, such as the last release. Both serve the same requests, by turns."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.engine.documents import beside_checkout
from benchmarks.engine.measures import added_step_seconds, step_seconds, warm_run
from benchmarks.engine.workloads import endless, require_valid

_CROWD = 256  # Requests in flight, in the measures that take no --clients.
_LONG_PROMPT = 4000
_DOCUMENT = (2048, 128)  # Tokens in and out.
_EXTRACT_MANY = Path(__file__).with_name("extract_many.py")


def floor(launcher, workloads, args):
    for batch in args.clients:
        turns = _by_turns(launcher, args, lambda server, _, batch=batch: (1, step_seconds(server, workloads, batch)))
        _report(f"batch {batch}, steps a second", turns)


def restaurants(launcher, workloads, args):
    for clients in args.clients:
        warm_up = workloads.restaurants(workloads.rows(clients))
        bodies = [workloads.restaurants(workloads.rows(clients * args.rounds)) for _ in range(args.turns + 1)]

        def timed(server, turn, warm_up=warm_up, bodies=bodies):
            run = warm_run(server, warm_up, bodies[turn])
            require_valid(workloads.schema, run)
            return run.total("completion_tokens"), run.seconds

        _report(f"{clients} clients, tokens a second", _by_turns(launcher, args, timed))


def maskbench(launcher, workloads, args):
    clients = max(args.clients)
    count = clients * args.rounds
    bodies = workloads.maskbench(count * (args.turns + 1), max_new_tokens=256)

    def timed(server, turn):
        server.flush()
        run = server.run(bodies[turn * count :][:count], clients)
        served = replace(run, replies=[reply for reply in run.replies if "error" not in reply])
        return served.total("completion_tokens"), run.seconds

    _report(f"{clients} clients, tokens a second", _by_turns(launcher, args, timed))


def long_prompts(launcher, workloads, args):
    """Each is read, and answered with one token."""
    prompts = [workloads.random_prompts(32 if turn else 4, _LONG_PROMPT) for turn in range(args.turns + 1)]

    def timed(server, turn):
        run = server.run([endless(prompt, 1) for prompt in prompts[turn]], 8)
        return run.total("prompt_tokens") - run.total("cached_tokens"), run.seconds

    _report(f"prompts of {_LONG_PROMPT}, tokens a second", _by_turns(launcher, args, timed))


def long_documents(launcher, workloads, args):
    """The time includes filling the batch and emptying it."""
    clients, (length, written) = _CROWD, _DOCUMENT
    prompts = [workloads.random_prompts(clients * args.rounds if turn else 8, length) for turn in range(args.turns + 1)]

    def timed(server, turn):
        run = server.run([endless(prompt, written) for prompt in prompts[turn]], clients)
        assert run.total("completion_tokens") == written * len(run.replies), run.replies[0]
        return len(run.replies), run.seconds

    _report(f"{length} in, {written} out, {clients} clients, documents a second", _by_turns(launcher, args, timed))


def shared_prefix(launcher, workloads, args):
    batch, (prefix,) = _CROWD, workloads.random_prompts(1, _LONG_PROMPT)
    prompts = [prefix + own for own in workloads.random_prompts(batch, 8)]
    turns = _by_turns(launcher, args, lambda server, turn: (1, added_step_seconds(server, prompts, pairs=1)))
    _report(f"{batch} sequences that share {_LONG_PROMPT} tokens, steps a second", turns)


def extract_many(launcher, workloads, args):
    """Each side has its own checkout's client, in processes that share the documents and the requests in flight."""
    texts = [[row["text"] for row in workloads.rows(_CROWD * (args.rounds + 1))] for _ in range(args.turns + 1)]

    def timed(server, turn, count):
        job = {"url": server.url, "schema": workloads.schema, "clients": _CROWD // count}
        warm_up, own = texts[turn][:_CROWD], texts[turn][_CROWD:] if turn else []
        jobs = [json.dumps(job | {"warm_up": warm_up[at::count], "texts": own[at::count]}) for at in range(count)]
        server.flush()
        with ThreadPoolExecutor(count) as pool:
            reports = map(json.loads, pool.map(partial(server.python, _EXTRACT_MANY), jobs))
            starts, ends, busy, failed = zip(*reports, strict=True)
        seconds = max(ends) - min(starts)
        if own:
            print(f"  {sum(failed)} of {len(own)} records failed; clients were busy {sum(busy):.1f} s of {seconds:.1f}")
        return len(own) - sum(failed), seconds

    for count in args.processes:
        turns = _by_turns(launcher, args, partial(timed, count=count))
        _report(f"extract_many, {_CROWD} at a time from {count} processes, records a second", turns)


def _by_turns(launcher, args, timed):
    """Each side's (work, seconds) in each turn. A first turn warms up, and the sides take turns to go first."""
    servers = launcher.sides(args.variants, args.beside)
    sides = {name: [] for name in servers}
    for turn in range(args.turns + 1):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            sides[name].append(timed(servers[name], turn))
    return {name: results[1:] for name, results in sides.items()}


def _report(title, sides):
    rates = {name: sum(work for work, _ in side) / sum(seconds for _, seconds in side) for name, side in sides.items()}
    print(f"{title}:")
    for name, side in sides.items():
        by_turn = " ".join(f"{work / seconds:.1f}" for work, seconds in side)
        print(f"  {name}: {rates[name]:.1f}, {rates[name] / rates['beside']:.3f}x (by turn {by_turn})", flush=True)


MEASURES = {
    "floor": floor,
    "restaurants": restaurants,
    "maskbench": maskbench,
    "documents": beside_checkout,
    "long-prompts": long_prompts,
    "long-documents": long_documents,
    "shared-prefix": shared_prefix,
    "extract-many": extract_many,
}
