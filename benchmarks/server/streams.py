"""How much 20 hostile schemas and stop patterns delay 8 running streams. Calm and hostile periods alternate."""

import contextlib
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.server.tiny import launch_tiny
from tests.server.launched import LaunchedServer

STREAMS = 8
CALM_S = 8
TARGET = 3


def nested(wrap, depth):
    """JSON text, which the body's own nesting limit does not stop."""
    before, after = json.dumps(wrap("HOLE")).split('"HOLE"')
    return before * depth + '{"type": "string"}' + after * depth


def hostile_bodies(salt):
    """`salt` keeps one round's requests out of the caches for the next."""
    either = [{"oneOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]
    doubling = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(60)} | {"d60": {}}
    schemas = {
        "nesting 1,000 deep": nested(lambda inner: {"type": "array", "items": inner, "title": str(salt)}, 1000),
        "anyOf 25 deep": nested(lambda inner: {"anyOf": [inner, {"const": salt}]}, 25),
        "100,000 enum values": {"enum": [f"value {salt} {i}" for i in range(100_000)]},
        "maxItems of a million": {"type": "array", "items": {"type": "integer"}, "maxItems": 10**6 + salt},
        "minItems of a million": {"type": "array", "minItems": 10**6 + salt},
        "maxLength 50,000": {"type": "string", "maxLength": 50_000 + salt},
        "allOf of 40 oneOf": {"type": "object", "allOf": either, "title": str(salt)},
        "doubling references": {"$defs": doubling, "$ref": "#/$defs/d0", "title": str(salt)},
        "10,000 properties": {"properties": {f"p{salt}_{i}": {"type": "integer"} for i in range(10_000)}},
        "exponential pattern": {"type": "string", "pattern": f"^(a|b)*a(a|b){{{40 + salt}}}$"},
        "backtracking pattern": {"type": "string", "pattern": "^(x+x+)+y$", "minLength": 60 + salt},
        "large multipleOf": {"type": "integer", "multipleOf": 999_999_937 + salt},
    }
    params = {name: {"json_schema": schema} for name, schema in schemas.items()} | {
        "regex of nested repeats": {"regex": f"((a{{1,{100 + salt}}}){{1,100}}){{1,100}}"},
        "exponential regex": {"regex": f"[ab]*a[ab]{{{30 + salt}}}"},
        "backtracking stop": {"stop_regex": "(.+.+)+☃"},
        "exponential stop": {"stop_regex": f"(?s).*[a-m].{{{60 + salt}}}☃"},
        "stop of nested repeats": {"stop_regex": f"((.{{1,{100 + salt}}}){{1,100}}){{1,100}}☃"},
        "32 wide stops": {"stop_regex": [rf"(?i)[\w\W]{{0,{20 + i + salt}}}☃" for i in range(32)]},
        "32 ambiguous stops": {"stop_regex": [f"{'(.?)' * 60}☃{i + salt}" for i in range(32)]},
        "32 long stop strings": {"stop": ["ab" * 2000 + str(i + salt) for i in range(32)]},
    }
    return {n: json.dumps({"text": "Data:", "sampling_params": {"max_new_tokens": 24, **p}}) for n, p in params.items()}


class Streams:
    """Keeps streams running, and adds each gap between two tokens to whichever list `gaps` then is."""

    def __init__(self, server):
        self.gaps = []
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=self._read, args=(server, n), daemon=True) for n in range(STREAMS)]
        for thread in self._threads:
            thread.start()

    def close(self):
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def _read(self, server, number):
        params = {"temperature": 0, "max_new_tokens": 200 + 10 * number, "ignore_eos": True}
        body = {"text": f"Story {number}:", "sampling_params": params, "stream": True}
        while not self._stopped.is_set():
            last = None
            with server.http.stream("POST", "/generate", json=body) as response:
                for line in response.iter_lines():
                    if self._stopped.is_set():
                        return
                    if line.startswith("data: {"):
                        now = time.perf_counter()
                        self.gaps.extend([now - last] if last else [])
                        last = now


def send_all(server, bodies):
    def send(body):
        start = time.perf_counter()
        return server.http.post("/generate", content=body).status_code, time.perf_counter() - start

    with ThreadPoolExecutor(len(bodies)) as pool:
        return dict(zip(bodies, pool.map(send, bodies.values()), strict=True))


def report(folder, model, num_rounds):
    """Print the gaps between a stream's tokens, and give the misses."""
    rounds, calm, hostile, statuses = [hostile_bodies(salt) for salt in range(num_rounds)], [], [], set()
    flags = ["--max-total-tokens", "8192"]
    with launch_tiny(folder, *flags) if model == "tiny" else LaunchedServer(model, *flags) as server:
        server.wait_ready().generate(text="Warm:", json_schema={"type": "boolean"})
        with contextlib.closing(Streams(server)) as streams:
            time.sleep(2)
            for bodies in rounds:
                streams.gaps = calm
                time.sleep(CALM_S)
                streams.gaps = hostile
                answers = send_all(server, bodies)
                statuses.update(status for status, _ in answers.values())
    for name, (status, seconds) in answers.items():
        print(f"{name:26} {status} after {seconds:.1f} s")
    cuts = {name: statistics.quantiles(gaps, n=100) for name, gaps in (("calm", calm), ("hostile", hostile))}
    for (name, cut), gaps in zip(cuts.items(), (calm, hostile), strict=True):
        print(
            f"{name}: {len(gaps)} gaps, p50 {cut[49] * 1e3:.1f}, p99 {cut[98] * 1e3:.1f}, max {max(gaps) * 1e3:.0f} ms"
        )
    ratio = cuts["hostile"][98] / cuts["calm"][98]
    print(f"p99 rose {ratio:.2f} times")
    return ["streams"] if ratio >= TARGET or not statuses <= {200, 400} else []
