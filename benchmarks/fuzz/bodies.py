"""Fuzzes the request bodies of a tiny model's server on a loopback port, with schemathesis.

    python -m benchmarks.fuzz.bodies [--cases 40] [--seed 1]      # needs structgen[fuzz]

A body that is made from the OpenAPI description alone is nearly always refused. So beside each such body, each of its
fields is sent alone in a valid example. It exits 1 after a 5xx, a hang or a finished reply that is not valid.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from collections import Counter

import httpx
import hypothesis
import schemathesis
from schemathesis import GenerationMode

from benchmarks.server.tiny import launch_tiny

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 4}}, "required": ["city"]}
_QUOTING = {"type": "array", "items": {"type": "string", "x-verbatim": True}, "maxItems": 2}
_CHAT = {"messages": [{"role": "user", "content": "Where?"}]}
_SHORT = {"max_new_tokens": 6}
_OPENAI = {"model": "tiny", "max_tokens": 6}
_RESPONSE = {"model": "tiny", "max_output_tokens": 6, "input": "Where?"}
_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}}
_TOOLS = {"tools": [{"type": "function", "function": {"name": "go", "parameters": _SCHEMA}}]}
_EXAMPLES = {
    "/generate": [
        {"text": "Where?", "sampling_params": _SHORT},
        {"text": ["a", "b"], "sampling_params": _SHORT, "return_logprob": True, "top_logprobs_num": 2},
        {"input_ids": [5, 6], "sampling_params": {**_SHORT, "regex": "[a-c]{3}"}, "stream": True},
        {**_CHAT, "sampling_params": {**_SHORT, "json_schema": _SCHEMA}, "return_fields": True},
        {"text": "a", "source": "one two", "sampling_params": {**_SHORT, "json_schema": _QUOTING}},
    ],
    "/v1/chat/completions": [
        {**_OPENAI, **_CHAT, "logprobs": True},
        {**_OPENAI, **_CHAT, **_FORMAT, "stream": True},
        {**_OPENAI, **_CHAT, **_TOOLS, "tool_choice": "required"},
        {**_OPENAI, **_CHAT, **_TOOLS, "stream": True},
    ],
    "/v1/completions": [{**_OPENAI, "prompt": "a", "logprobs": 1}, {**_OPENAI, "prompt": [[5], [6]], "stream": True}],
    "/v1/responses": [
        {**_RESPONSE, "text": {"format": {"type": "json_schema", "name": "place", "schema": _SCHEMA}}},
        {**_RESPONSE, "tools": [{"type": "function", "name": "go", "parameters": _SCHEMA}], "stream": True},
    ],
    "/extract": [{"text": "It is in Rome.", "json_schema": _SCHEMA, "sampling_params": {"max_new_tokens": 16}}],
    "/check": [{"json_schema": _SCHEMA}, {"regex": "a+", "valid": ["a"], "fuzz": 2}],
    "/tokenize": [{"prompt": "a"}, _CHAT],
    "/detokenize": [{"tokens": [5, 6]}],
    "/abort_request": [{"rid": "a"}],
}
_PROMPTS = ("text", "input_ids", "messages", "prompt")  # A body has only one of these.
_LAST_EVENT = r'\[DONE\]|.*"type": ?"response\.(in)?complete'
_HANG_S = 120


def grafts(body, examples, rng):
    """A valid example for each field of the body, with that field in it."""
    for name, value in body.items():
        example = rng.choice(examples)
        if name == "sampling_params" and isinstance(value, dict):
            yield from ({**example, name: params} for params in grafts(value, [example.get(name, {})], rng))
        else:
            kept = {key: old for key, old in example.items() if not (key in _PROMPTS and name in _PROMPTS)}
            yield {**kept, name: value}


def fault_in(response):
    if response.status_code >= 500:
        return response.text
    is_stream = "event-stream" in response.headers.get("content-type", "")
    texts = re.findall("^data: (.*)", response.text, re.M) if is_stream else [response.text]
    if is_stream and not re.match(_LAST_EVENT, texts.pop()):
        return "the stream has no end"
    for parsed in map(json.loads, filter(None, texts)):
        for reply in parsed if isinstance(parsed, list) else [parsed]:
            error, meta = reply.get("error"), reply.get("meta_info", {})
            if isinstance(error, dict) and error.get("type") in ("internal_error", "service_unavailable_error"):
                return error["message"]
            if meta.get("valid") is False and meta["finish_reason"] == {"type": "stop", "matched": None}:
                return f"a finished reply is not valid: {reply['text']!a}"
    return None


class Campaign:
    def __init__(self, server, seed):
        self.statuses = {path: Counter() for path in _EXAMPLES}
        self.faults = set()
        self._server = server
        self._seed = seed
        self._rng = random.Random(seed)
        self._sent = set()

    def fuzz(self, operation, mode, cases):
        phases, checks = [hypothesis.Phase.generate], list(hypothesis.HealthCheck)

        @hypothesis.seed(self._seed)
        @hypothesis.settings(max_examples=cases, phases=phases, suppress_health_check=checks, deadline=None)
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def generate(case):
            bodies.append(case.body)

        bodies, examples = list(_EXAMPLES[operation.path]), _EXAMPLES[operation.path]
        generate()
        for body in bodies:
            for variant in (body, *(grafts(body, examples, self._rng) if isinstance(body, dict) else ())):
                self._send(operation.path, variant if isinstance(variant, bytes) else json.dumps(variant).encode())

    def _send(self, path, content):
        if (path, content) in self._sent:
            return
        self._sent.add((path, content))
        try:
            headers = {"Content-Type": "application/json"}
            response = self._server.http.post(path, content=content, headers=headers, timeout=_HANG_S)
            self.statuses[path][response.status_code] += 1
            fault = fault_in(response)
        except (httpx.HTTPError, ValueError) as error:
            fault = repr(error)
        if fault and fault not in self.faults:
            self.faults.add(fault)
            print(f"{path} {content[:1000]!r}\n    {fault:.300}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=40, help="valid bodies for each route; a quarter as many faulty")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    flags = ["--max-total-tokens", "4096", "--context-length", "512", "--max-batch-size", "64"]
    with tempfile.TemporaryDirectory() as folder, launch_tiny(folder, *flags) as server:
        description = schemathesis.openapi.from_dict(server.wait_ready().http.get("/openapi.json").json())
        campaign = Campaign(server, args.seed)
        for path, statuses in campaign.statuses.items():
            campaign.fuzz(description[path]["POST"], GenerationMode.POSITIVE, args.cases)
            campaign.fuzz(description[path]["POST"], GenerationMode.NEGATIVE, max(1, args.cases // 4))
            print(f"{path}: {dict(statuses)}", flush=True)
        server.wait_idle()
        if "Traceback" in (log := server.log()):
            campaign.faults.add("a traceback in the log")
            print(log[log.index("Traceback") :][:5000])
    total = sum(campaign.statuses.values(), Counter())
    print(f"{len(campaign.faults)} findings in {total.total()} requests, {total[200] / total.total():.0%} answered 200")
    sys.exit(bool(campaign.faults))


if __name__ == "__main__":
    main()
