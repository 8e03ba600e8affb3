"""This checkout against another one, such as the last release. Both serve the same requests, by turns."""

from dataclasses import replace

from benchmarks.engine.documents import beside_checkout
from benchmarks.engine.measures import step_seconds, warm_run
from benchmarks.engine.workloads import require_valid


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


def _by_turns(launcher, args, timed):
    """Each side's (work, seconds) in each turn. A first turn warms up, and the sides take turns to go first."""
    sides = {launcher.server(): [], launcher.server(checkout=args.beside): []}
    for turn in range(args.turns + 1):
        for server in list(sides)[:: -1 if turn % 2 else 1]:
            sides[server].append(timed(server, turn))
    return [results[1:] for results in sides.values()]


def _report(title, sides):
    ours, theirs = (sum(work for work, _ in side) / sum(seconds for _, seconds in side) for side in sides)
    print(f"{title}: {ours:.1f} here, {theirs:.1f} beside, {ours / theirs:.3f}x")
    for name, side in zip(("here", "beside"), sides, strict=True):
        print(f"  {name}, by turn:", *(f"{work / seconds:.1f}" for work, seconds in side), flush=True)


MEASURES = {"floor": floor, "restaurants": restaurants, "maskbench": maskbench, "documents": beside_checkout}
