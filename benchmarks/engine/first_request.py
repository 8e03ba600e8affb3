"""Times the first constrained requests after "Ready" beside later ones, each round with schemas that are new.

python -m benchmarks.engine.first_request --model HuggingFaceTB/SmolLM2-135M-Instruct
python -m benchmarks.engine.first_request --model TOKENIZER_DIR --shape llama-1b

Further flags go to the server. "Outside" is a round's time less that of the engine's steps.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.engine.servers import SHAPES, Launcher, Server, write_shape

_CLIENTS = 16
_ROUNDS = 3


def _schema(name):
    fields = {name: {"type": "string", "maxLength": 12}, "day": {"type": "string", "format": "date"}}
    return {"type": "object", "properties": fields, "required": list(fields)}


# For each kind of request: its sampling parameters, given a name that makes the constraint new, and its other fields.
_KINDS = {
    "schema": (lambda name: {"json_schema": _schema(name)}, {}),
    "fields": (lambda name: {"json_schema": _schema(name), "temperature": 0}, {"return_fields": True}),
    "logprobs": (
        lambda name: {"json_schema": _schema(name), "top_p": 0.9},
        {"return_logprob": True, "top_logprobs_num": 5, "logprob_start_len": 0},
    ),
    "budget": (lambda name: {"json_schema": _schema(name), "finish_within_budget": True, "max_new_tokens": 48}, {}),
    "regex": (lambda name: {"regex": rf"{name}: \w{{4}} \d{{3}}"}, {}),
    "recursive": (lambda name: {"ebnf": f'root ::= "(" root ")" | "{name}"'}, {}),
}


def _bodies(kind, number, tokens):
    constraint, fields = _KINDS[kind]
    for client in range(_CLIENTS):
        name = f"{kind}_{number}_{client}"
        params = {"max_new_tokens": tokens, "sampling_seed": client, **constraint(name)}
        yield {"text": f"{name} is described here:", "sampling_params": params, **fields}


def _time_round(server: Server, bodies):
    before = server.state()["step_seconds"]
    run = server.run(bodies, _CLIENTS)
    if failed := [reply for reply in run.replies if "error" in reply]:
        raise SystemExit(f"a request failed: {failed[0]}")
    steps = server.state()["step_seconds"] - before
    return f"{run.seconds:6.2f} s ({run.num_steps:3} steps, outside {run.seconds - steps:5.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a model, or with --shape a tokenizer")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this shape")
    parser.add_argument("--checkout", type=Path, help="serve from this copy of the repository")
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=list(_KINDS))
    parser.add_argument("--tokens", type=int, default=32, help="the most that a request writes")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        kernels = Path(folder, "triton")
        os.environ["TRITON_CACHE_DIR"] = str(kernels)  # Empty, so that a kernel which is compiled late shows.
        model = f"{folder}/model" if args.shape else args.model
        if args.shape:
            flags += write_shape(args.shape, args.model, model)
        with Launcher(model, flags) as launcher:
            started = time.perf_counter()
            server = launcher.server(checkout=args.checkout)
            print(f"Ready after {time.perf_counter() - started:.1f} s. Rounds of {_CLIENTS} requests at once:")
            for kind in args.kinds:
                known = set(kernels.rglob("*.cubin"))
                rounds = [_time_round(server, list(_bodies(kind, number, args.tokens))) for number in range(_ROUNDS)]
                late = sorted(path.stem for path in set(kernels.rglob("*.cubin")) - known)
                print(f"{kind:10} first {', then '.join(rounds)}", *(["; compiled late:", *late] if late else []))


if __name__ == "__main__":
    main()
