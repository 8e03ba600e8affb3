"""A seeded mix of good, malformed and abandoned requests, with a verdict on each."""

import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from tests.server.live import events_of

EXPECTED = {"answered", "refused", "abandoned", "overloaded"}

_LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 900},
    {"enum": ["red", "猫", "🦊", None]},
    {"type": "string", "maxLength": 6},
    {"type": "string", "pattern": "^[a-f]{2}$"},
    {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
]
_FAULTS = [
    {"sampling_params": {"top_p": 7}},
    {"sampling_params": {"json_schema": {"type": "strng"}}},
    {"sampling_params": {"json_schema": {"$ref": "#"}}},
    {"sampling_params": {"regex": "([a-z"}},
    {"sampling_params": {"stop_regex": "(?=a)"}},
    {"sampling_params": {"max_new_tokens": 10**9}},
    {"input_ids": [10**9], "text": None, "messages": None},
    {"text": {"a": 1}},
    {"regex": "a"},
]


def send_mixed(server, number):
    rng = random.Random(number)
    body = _body(rng, number)
    if number % 10 == 0:
        return _send_malformed(server, rng, body)
    if number % 10 == 1:
        body["sampling_params"].update(max_new_tokens=None, ignore_eos=True)
        with server.open_request(body):
            time.sleep(rng.choice([0, 0.002, 0.02, 0.2]))
        return "abandoned"
    response = server.http.post("/generate", json=body)
    if response.status_code == 503 and "--max-" in response.text:
        return "overloaded"
    if response.status_code != 200:
        return f"{number}: {response.text}"
    replies = events_of(response) if body["stream"] else response.json()
    replies = replies if isinstance(replies, list) else [replies]
    finished = [reply for reply in replies if "error" in reply or reply["meta_info"]["finish_reason"]]
    sound = len(finished) == body["sampling_params"]["n"] and all(_is_sound(reply, body) for reply in finished)
    return "answered" if sound else f"{number}: {finished}"


def soak(server, numbers, clients, send=send_mixed):
    """Send the requests of these numbers. Any verdict outside EXPECTED describes a fault."""
    with ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(lambda number: send(server, number), numbers))


def held(server):
    """What counts against each of the server's shared bounds."""
    info = server.http.get("/server_info").json()
    return {name: amount for name, amount in (info | info["internal_states"][0]).items() if name.startswith("held_")}


def _body(rng, number):
    text = "Shared instructions. " * rng.choice([0, 10]) + f"Document {number}. " * rng.randint(1, 8)
    params = {"temperature": rng.choice([0, 0, 1]), "sampling_seed": number, "n": rng.choice([1] * 9 + [2])}
    kind = rng.random()
    if kind < 0.5:
        names = [f"k{number if kind < 0.2 else 0}", "b"]  # Two in five of the schemas are new to the server.
        properties = {name: rng.choice(_LEAVES) for name in names}
        params["json_schema"] = {"type": "object", "properties": properties, "required": names}
        params["max_new_tokens"] = rng.choice([5, 64, 64])
    elif kind < 0.65:
        params["regex"] = rng.choice(["yes|no", "[0-9]{2}-[a-z]{1,3}"])
    else:
        params.update(max_new_tokens=rng.randint(0, 8), stop="ing", stop_regex=r"\d\d", top_p=rng.choice([1, 0.9]))
    prompt = rng.choice([{"text": text}, {"messages": [{"role": "user", "content": text}]}])
    extras = {"return_logprob": rng.random() < 0.1, "return_fields": kind < 0.5 and rng.random() < 0.2}
    return {**prompt, "sampling_params": params, "stream": rng.random() < 0.4, **extras}


def _send_malformed(server, rng, body):
    raw = json.dumps(body)[:-1] if rng.random() < 0.2 else json.dumps(body | rng.choice(_FAULTS))
    response = server.http.post("/generate", content=raw)
    return {400: "refused", 503: "overloaded"}.get(response.status_code, f"{raw}: {response.text}")


def _is_sound(reply, body):
    if "error" in reply:
        return False
    params, meta = body["sampling_params"], reply["meta_info"]
    if meta["finish_reason"]["type"] != "stop":
        return meta["completion_tokens"] == params.get("max_new_tokens")
    if "json_schema" in params:
        return meta["valid"] and jsonschema.Draft202012Validator(params["json_schema"]).is_valid(
            json.loads(reply["text"])
        )
    if "regex" in params:
        return meta["valid"] and re.fullmatch(params["regex"], reply["text"])
    return not re.search(r"ing|\d\d", reply["text"])
