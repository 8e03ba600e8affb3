"""Records a second on the extraction jobs' documents: beside another checkout, and with drafts against without."""

import json
import shutil
import sys
from pathlib import Path

from benchmarks.client.accuracy import read_lines
from benchmarks.engine import steering
from benchmarks.engine.servers import joined
from benchmarks.engine.workloads import parsed

JOBS = ("receipts", "restaurants", "bookings", "pizzas")
NO_DRAFTS = "--disable-drafts"
_RECORD_TOKENS = 400
_LEAST_A_TURN = 8


class Job:
    """A schema, and its `train` and `dev` rows. Each row's seed is its own among those of all jobs."""

    def __init__(self, folder, first_seed):
        self.name = folder.name
        self.schema = json.loads((folder / "schema.json").read_text(encoding="utf-8"))
        self.train, self.dev = read_lines(folder / "train.jsonl"), read_lines(folder / "dev.jsonl")
        self.rows = self.train + self.dev
        for seed, row in enumerate(self.rows, first_seed):
            row["seed"] = seed

    def body(self, workloads, row, salt):
        params = {"json_schema": json.dumps(self.schema), "max_new_tokens": _RECORD_TOKENS}
        params |= {"temperature": 0, "sampling_seed": row["seed"]}
        text = workloads.prompt(row["text"], self.schema)
        return {"text": text, "source": row["text"], "cache_salt": salt, "sampling_params": params}


def read_jobs(data, names):
    jobs = []
    for name in names:
        jobs.append(Job(data / "jobs" / name, sum(len(job.rows) for job in jobs)))
    return jobs


def targets_of(jobs, tokenizer):
    texts = [json.dumps(row["expected"], ensure_ascii=False) for job in jobs for row in job.rows]
    return [[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in texts]


def steering_flags(jobs, tokenizer, folder):
    """Flags with which a server writes the jobs' expected records."""
    shutil.copy(steering.__file__, Path(folder, "steered.py"))
    Path(folder, steering.TARGETS).write_text(json.dumps(targets_of(jobs, tokenizer)), encoding="utf-8")
    sys.path.append(folder)
    return ["--logit-processors", "steer=steered:hook"]


def beside_checkout(launcher, workloads, args):
    _compare({"here": launcher.server(), "beside": launcher.server(checkout=args.beside)}, workloads, args)


def with_and_without_drafts(launcher, workloads, args):
    _compare({"drafts": launcher.server(), "none": launcher.server(NO_DRAFTS)}, workloads, args)


def _compare(sides, workloads, args):
    for job in args.jobs:
        for clients in args.clients:
            rows, runs = _by_turns(list(sides.values()), job, workloads, clients, args)
            ours, theirs = map(joined, runs)
            by_turn = " ".join(f"{other.seconds / one.seconds:.2f}" for one, other in zip(*runs, strict=True))
            same = sum(one["text"] == other["text"] for one, other in zip(ours.replies, theirs.replies, strict=True))
            print(
                f"{job.name}, {clients} clients: {theirs.seconds / ours.seconds:.2f}x the records a second (by turn "
                f"{by_turn}) in {ours.num_steps / theirs.num_steps:.2f}x the steps; {same} of {len(rows)} texts equal"
            )
            for name, run in zip(sides, (ours, theirs), strict=True):
                pairs = zip(rows, run.replies, strict=True)
                right = sum(parsed(reply["text"]) == row["expected"] for row, reply in pairs)
                print(
                    f"  {name}: {len(rows) / run.seconds:.2f} records/s, {run.num_steps / len(rows):.1f} steps a "
                    f"record, {run.total('drafted_tokens') / run.total('completion_tokens'):.0%} drafted, "
                    f"{run.forced_share:.0%} forced, {right} records as expected; {run.steps}",
                    flush=True,
                )


def _by_turns(servers, job, workloads, clients, args):
    """The rows that were timed, and each server's runs over them, after a warm-up on `train` rows.

    Where the `dev` rows run out they come again under a new salt, so that no cache and no draft has seen a row before.
    """
    for server in servers:
        server.flush()
        server.run([job.body(workloads, row, "0") for row in job.train[: max(clients, args.warm_up)]], max(clients, 16))
    count, rows, runs = max(clients * args.rounds, _LEAST_A_TURN), [], [[] for _ in servers]
    for turn in range(args.turns):
        places = [divmod(number, len(job.dev)) for number in range(turn * count, (turn + 1) * count)]
        rows += [job.dev[index] for _, index in places]
        bodies = [job.body(workloads, job.dev[index], str(lap)) for lap, index in places]
        for server, own in list(zip(servers, runs, strict=True))[:: -1 if turn % 2 else 1]:
            own.append(server.run(bodies, clients))
            if failed := [reply for reply in own[-1].replies if "error" in reply]:
                raise SystemExit(f"a request failed: {failed[0]}")
    return rows, runs
