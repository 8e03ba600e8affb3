"""The engine against the hardware's limit and against its own unconstrained rate."""

import json
import random
from dataclasses import replace
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine.servers import joined
from benchmarks.engine.workloads import endless, require_valid, unconstrained
from structgen.models.recurrent import RecurrentHook
from structgen.models.state_pool import StatePool

_CONTEXT = 512
_SHORT, _LONG = 16, 144
DETERMINISTIC = "--enable-deterministic-inference"


def over_memory_floor(launcher, workloads, args):
    config = AutoConfig.from_pretrained(args.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    looked_up = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.numel()
    in_experts = sum(parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name)
    passed_over = 1 - config.num_experts_per_tok / config.num_experts if in_experts else 0  # By one token.
    states = RecurrentHook(model).shapes(model.dtype)
    kv_layers = config.num_hidden_layers - len(states)
    kv_bytes = 2 * kv_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    sequence_bytes = _CONTEXT * kv_bytes + 2 * StatePool(states, model.device).bytes_per_row  # Read, and written.
    server, bandwidth = launcher.server(), _bandwidth()
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e12:.2f} TB/s in a large copy")
    for batch in args.clients:
        weight_bytes = (model.num_parameters() - looked_up - in_experts * passed_over**batch) * model.dtype.itemsize
        floor = (weight_bytes + batch * sequence_bytes) / bandwidth
        step = step_seconds(server, workloads, batch)
        print(f"batch {batch}: {step * 1e3:.2f} ms a step, floor {floor * 1e3:.2f} ms, {step / floor:.2f}x", flush=True)


def restaurants_over_free_text(launcher, workloads, args):
    for clients in args.clients:
        turns = [_restaurant_runs(launcher.server(), workloads, clients, args.rounds) for _ in range(args.turns)]
        _report(clients, turns)


def maskbench_over_free_text(launcher, workloads, args):
    server, clients = launcher.server(), max(args.clients)
    count = clients * args.rounds
    bodies = workloads.maskbench(clients + count * args.turns, max_new_tokens=256)
    server.run(bodies[:clients], clients)
    turns = [_served_runs(server, bodies[at : at + count], clients) for at in range(clients, len(bodies), count)]
    served = [reply["meta_info"] for guided, _ in turns for reply in guided.replies]
    valid = [meta["valid"] for meta in served if meta["finish_reason"]["type"] == "stop"]
    print(f"{len(served)} of {len(bodies) - clients} schemas served, each compiled in the run")
    print(f"{sum(valid)} of the {len(valid)} outputs that ended within the token limit are valid")
    _report(clients, turns)


def deterministic_cost(launcher, workloads, args):
    servers = launcher.server(), launcher.server(DETERMINISTIC)
    for batch in args.clients:
        usual, steady = (step_seconds(server, workloads, batch) for server in servers)
        print(
            f"batch {batch}: {usual * 1e3:.2f} ms a step, deterministic {steady * 1e3:.2f}, {steady / usual - 1:+.1%}"
        )
    clients = max(args.clients)
    warm_up, bodies = (workloads.restaurants(workloads.rows(clients * count)) for count in (1, args.rounds))
    runs = [warm_run(server, warm_up, bodies) for _ in range(1 + args.turns) for server in servers]
    for run in runs:
        require_valid(workloads.schema, run)
    usual, steady = (joined(runs[first::2]).tokens_per_second for first in (2, 3))  # The first turn warms up.
    print(
        f"restaurants, {clients} clients: {usual:.0f} tokens/s, deterministic {steady:.0f}, {usual / steady - 1:+.1%}"
    )
    usual, steady = (_count_distinct(server, workloads, clients) for server in servers)
    print(f"distinct outputs, logprobs included, in 200 runs: {usual}, deterministic {steady}", flush=True)


def by_concurrency(launcher, workloads, args):
    from matplotlib.figure import Figure

    rates = []
    for clients in (levels := [2**power for power in range(9)]):
        runs = _restaurant_runs(launcher.server(), workloads, clients, min(args.rounds // 2, 768 // clients))
        _report(clients, [runs])
        rates.append([run.tokens_per_second for run in runs])
    figure = Figure(figsize=(6, 3.5), layout="tight")
    axes = figure.subplots()
    axes.plot(levels, rates, marker="o", label=["restaurant schema", "no constraint"])
    axes.set_xscale("log", base=2)
    axes.set_xticks(levels, map(str, levels))
    axes.set(xlabel="clients", ylabel="output tokens a second", ylim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(args.plot, metadata={"Date": None})


def memory_level(launcher, workloads, args):
    server, sizes = launcher.server(), []
    for _ in range(10):
        require_valid(workloads.schema, server.run(workloads.restaurants(workloads.rows(1000)), max(args.clients)))
        sizes.append(server.resident_bytes() // 2**20)
    print(f"resident MiB after each 1,000 requests: {sizes}; pages in use at the end: {server.state()['used_pages']}")


def _restaurant_runs(server, workloads, clients, rounds):
    """The job with its schema, then with none."""
    warm_up, bodies = (workloads.restaurants(workloads.rows(clients * count)) for count in (1, rounds))
    guided = warm_run(server, warm_up, bodies)
    require_valid(workloads.schema, guided)
    return guided, warm_run(server, warm_up, unconstrained(bodies, guided.replies))


def warm_run(server, warm_up, bodies):
    """From as many clients as `warm_up` has requests, with none of the documents in the prefix cache."""
    server.flush()
    server.run(warm_up, len(warm_up))
    return server.run(bodies, len(warm_up))


def _served_runs(server, bodies, clients):
    """The requests with their schemas, then those that were not refused with none."""
    server.flush()
    run = server.run(bodies, clients)
    served = [(body, reply) for body, reply in zip(bodies, run.replies, strict=True) if "error" not in reply]
    guided = replace(run, replies=[reply for _, reply in served])
    server.flush()
    return guided, server.run(unconstrained([body for body, _ in served], guided.replies), clients)


def _report(clients, turns):
    guided, free = map(joined, zip(*turns, strict=True))
    rates = f"{guided.tokens_per_second:.0f} tokens/s with a schema, {free.tokens_per_second:.0f} without"
    ratio, *each = (one.tokens_per_second / other.tokens_per_second for one, other in [(guided, free), *turns])
    by_turn = " ".join(f"{value:.2f}" for value in each)
    print(f"{clients} clients: {rates}, {ratio:.2f}x (by turn {by_turn}); {guided.forced_share:.0%} forced")
    print(f"  with: {guided.steps}\n  without: {free.steps}", flush=True)


def step_seconds(server, workloads, batch):
    """With distinct prompts that make the mean context 512 tokens."""
    return added_step_seconds(server, workloads.random_prompts(batch, _CONTEXT - (_SHORT + _LONG) // 2), pairs=3)


def added_step_seconds(server, prompts, pairs):
    """What each further step adds to the time of one request for all the prompts. Two shifts count as one step."""

    def timed(length):
        run = server.run([endless(prompts, length)], 1)
        assert all(reply["meta_info"]["completion_tokens"] == length for reply in run.replies[0]), run.replies
        return run.seconds, run.num_steps

    timed(_SHORT)  # Puts the prompts in the prefix cache.
    runs = [(timed(_SHORT), timed(_LONG)) for _ in range(pairs)]
    return median((long[0] - short[0]) / min(long[1] - short[1], _LONG - _SHORT) for short, long in runs)


def _count_distinct(server, workloads, clients):
    """One request, 200 times, among a changing number of others and with the prefix cache emptied in between."""
    rng, outputs = random.Random(0), set()
    probe = {"text": workloads.prompt("Tell a story. " * 30), "return_logprob": True}
    probe["sampling_params"] = {"temperature": 0, "max_new_tokens": 32, "ignore_eos": True}
    for count, load in [(1, 1), (9, 3), *((38, rng.randint(8, 2 * clients)) for _ in range(5))]:
        bodies = [probe] * count + workloads.restaurants(workloads.rows(load - 1))
        rng.shuffle(bodies)
        server.flush()
        found = [reply["meta_info"].get("output_token_logprobs") for reply in server.run(bodies, load).replies]
        outputs.update(json.dumps(logprobs) for logprobs in found if logprobs)
    return len(outputs)


def _bandwidth():
    """Bytes read and written a second by a copy much larger than the GPU's cache."""
    from triton.testing import do_bench

    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / (do_bench(lambda: target.copy_(source), return_mode="median") / 1e3)
