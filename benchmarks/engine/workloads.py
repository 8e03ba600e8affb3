"""The requests that the measures send, and the checks of their replies."""

import json
import lzma
import random
from itertools import cycle, islice

import jsonschema_rs
from transformers import AutoTokenizer

RECORD_TOKENS = 200  # More than any restaurant record takes.
# Nearly every step is inside a string, so it has a mask, and one token for each sequence.
_ENDLESS = json.dumps({"type": "array", "items": {"type": "string"}, "minItems": 200})


class Workloads:
    """Random weights are sampled with a seed, since their greedy output repeats one token."""

    def __init__(self, data, model, greedy):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.schema = json.loads((data / "restaurants.schema.json").read_text(encoding="utf-8"))
        lines = (data / "restaurants.jsonl").read_text(encoding="utf-8").splitlines()
        self._rows = cycle([json.loads(line) for line in lines])
        self._maskbench = data / "maskbench.jsonl.xz"
        self._temperature = 0.0 if greedy else 1.0
        self._random = random.Random(0)

    def rows(self, count):
        """The next rows, so that no timed run repeats the documents of its warm-up."""
        return list(islice(self._rows, count))

    def prompt(self, text, schema=None):
        instructions = "Extract one record from the text as JSON. Use null for what the text does not say."
        if schema is not None:
            instructions += f" It must fit this JSON schema:\n{json.dumps(schema)}"
        if not self.tokenizer.chat_template:
            return f"{instructions}\n\nText: {text}\n\nJSON:\n"
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def restaurants(self, rows, **params):
        return [self._body(self.prompt(row["text"], self.schema), self.schema, RECORD_TOKENS, **params) for row in rows]

    def maskbench(self, count, max_new_tokens):
        """A different schema for each request. It is not in the prompt, so that decoding is what is timed."""
        with lzma.open(self._maskbench, "rt", encoding="utf-8") as lines:
            schemas = [json.loads(line)["schema"] for line in islice(lines, count)]
        pairs = zip(self.rows(count), schemas, strict=True)
        return [self._body(self.prompt(row["text"]), schema, max_new_tokens) for row, schema in pairs]

    def random_prompts(self, count, length):
        return [self._random.choices(range(self.tokenizer.vocab_size), k=length) for _ in range(count)]

    def _body(self, text, schema, max_new_tokens, **params):
        drawing = {"temperature": self._temperature, "sampling_seed": self._random.getrandbits(32)}
        constraint = {"json_schema": json.dumps(schema), "max_new_tokens": max_new_tokens}
        return {"text": text, "sampling_params": drawing | constraint | params}


def endless(input_ids, length):
    """A request under a grammar that does not end before `length` tokens."""
    params = {"json_schema": _ENDLESS, "max_new_tokens": length, "temperature": 1.0}
    return {"input_ids": input_ids, "sampling_params": params}


def unconstrained(bodies, replies):
    """The same prompts with no schema, each writing as many tokens as it did with one."""
    free = []
    for body, reply in zip(bodies, replies, strict=True):
        length = {"max_new_tokens": reply["meta_info"]["completion_tokens"], "ignore_eos": True, "json_schema": None}
        free.append({**body, "sampling_params": body["sampling_params"] | length})
    return free


def count_valid(schema, texts):
    validator = jsonschema_rs.validator_for(schema)
    return sum(validator.is_valid(value) for value in map(parsed, texts) if value is not None)


def require_valid(schema, run):
    valid = count_valid(schema, [reply.get("text", "") for reply in run.replies])
    if valid < len(run.replies) or not all(reply["meta_info"]["valid"] for reply in run.replies):
        raise SystemExit(f"only {valid} of {len(run.replies)} replies are valid; the first: {run.replies[0]}")


def field_accuracy(rows, texts):
    marks = []
    for row, text in zip(rows, texts, strict=True):
        record = parsed(text) or {}
        marks += [key in record and record[key] == value for key, value in row["expected"].items()]
    return sum(marks) / len(marks)


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None
