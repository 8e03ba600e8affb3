"""Each kind of costly request, as a function from a size to the requests to send."""

import json
import random
import string

from benchmarks.server.calls import Post, post

_SHORT = {"max_new_tokens": 2}
_LONG = {"max_new_tokens": 500, "ignore_eos": True}
_BACKTRACKS = "^(?:(a|aa)+(?=b)b|a+c)$"
_VERBATIM = {"type": "string", "x-verbatim": True}
_SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1000}
_OWN_VALUES = 8  # The strings, keys, lists and objects of `_with_unknown` around a list.


def _generate(params, **fields):
    prompt = {} if fields.keys() & {"input_ids", "messages"} else {"text": "a"}
    return post({**prompt, "sampling_params": params, **fields})


def _with_unknown(value):
    return Post("/generate", b'{"text":"a","sampling_params":{"max_new_tokens":2},"x":%b}' % value)


def _repeated(item, count):
    return b"[%b%b]" % ((item + b",") * (count - 1), item)


def _array(items, count):
    return {"type": "array", "items": items, "minItems": count, "maxItems": count}


def _record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def _words(num_chars, seed=0, letters=string.ascii_lowercase + " " * 5):
    return "".join(random.Random(seed).choices(letters, k=num_chars))


def long_string(num_bytes):
    room = num_bytes - len(_with_unknown(b'""').body)
    return [_with_unknown(b'"%b%b"' % (b"\\n" * (room // 2), b"a" * (room % 2)))]


def ambiguous_tag(num_items):
    """Its forced text can be read in ever more ways. The limit on the free text has every parse kept."""
    grammar = f'root ::= x{{{num_items}}}\nx ::= "1" y\ny ::= "1" y? y? "1"?'
    parts = [
        {"type": "regex", "pattern": "[ab]"},
        {"type": "grammar", "grammar": grammar},
        {"type": "any_text", "max_chars": 3},
    ]
    tag = {"type": "structural_tag", "format": {"type": "sequence", "elements": parts}}
    return [_generate({"structural_tag": tag, "max_new_tokens": 300, "n": 4})]


def long_conversation(num_turns):
    """Too long for the context, so it is tried again with fewer and fewer turns."""
    turns = [{"role": "user", "content": _words(200, seed)} for seed in range(num_turns)]
    return [post({"input": turns, "truncation": "auto", "max_output_tokens": 16}, "/v1/responses")]


def deep_body(depth):
    return [_with_unknown(b"[" * (depth - 1) + b"]" * (depth - 1))]


def empty_lists(num_values):
    return [_with_unknown(_repeated(b"[]", num_values - _OWN_VALUES))]


def input_ids(count):
    return [Post("/generate", b'{"input_ids":%b}' % _repeated(b"300", count))]


def held_numbers(count):
    """A body that stays in flight. One of the numbers is its token limit."""
    return [_generate({**_LONG, "max_new_tokens": 30_000}, x=[300] * (count - 1))]


def messages(count, path="/generate"):
    return [post({"messages": [{"role": "user", "content": "a"}] * count}, path)]


def chat_messages(count):
    return messages(count, "/v1/chat/completions")


def logit_bias(count):
    return [_generate({**_SHORT, "logit_bias": dict.fromkeys(map(str, range(count)), 1)})]


def tokenize(num_chars):
    return [post({"prompt": ("a b " * num_chars)[:num_chars]}, "/tokenize")]


def detokenize(count):
    return [Post("/detokenize", b'{"tokens":%b}' % _repeated(b"30", count))]


def stop_pattern(num_tokens, width=40):
    return [_generate({**_LONG, "max_new_tokens": num_tokens, "n": 16, "stop_regex": rf".{{{width}}}\x00"})]


def backtracking(count, length=24):
    schema = _array({"const": "a" * length + "c", "pattern": _BACKTRACKS}, count)
    return [_generate({"max_new_tokens": 40 * count, "json_schema": schema})]


def look_ahead(num_chars):
    schema = {"const": "a" * (num_chars - 3) + "xA1", "pattern": "(?=.*[A-Z])(?=.*[0-9])x"}
    return [_generate({"max_new_tokens": num_chars // 2, "json_schema": schema})]


def judged_batch(count):
    params = {"max_new_tokens": 8, "json_schema": {"const": "ab", "pattern": "^a"}}
    return [_generate(params, text=["a"] * count, return_fields=True)]


def spans(count):
    params = {"max_new_tokens": 5 * count, "json_schema": _array({"const": "ab", "x-verbatim": True}, count)}
    return [_generate(params, source="ab " * count, return_fields=True)]


def forced_run(count, num_tokens=16):
    items = {"type": "array", "items": {"const": "lorem ipsum dolor sit amet " * 8}, "minItems": count}
    return [_generate({"max_new_tokens": num_tokens, "json_schema": _record(a={"type": "boolean"}, b=items)})]


def samples(n, params=_LONG):
    return [_generate({**params, "n": n})]


def prompts(count, params=_LONG):
    return [_generate(params, text=["a"] * count)]


def short_samples(n):
    return samples(n, _SHORT)


def short_prompts(count):
    return prompts(count, _SHORT)


def shared_prompt(num_tokens, n=4096):
    return [_generate({"n": n, "max_new_tokens": 16}, input_ids=[300] * num_tokens)]


def prompt_logprobs(num_tokens):
    """The last of the tokens is the output's."""
    return [_generate({"max_new_tokens": 1}, input_ids=[300] * (num_tokens - 1), **_SCORED)]


def echo(num_tokens):
    return [post({"prompt": [300] * num_tokens, "echo": True, "logprobs": 20, "max_tokens": 1}, "/v1/completions")]


def stream(num_tokens, incremental=None):
    form = {"incremental_streaming_output": True} if incremental else {}
    params = {**_LONG, "max_new_tokens": num_tokens}
    return [_generate(params, stream=True, return_logprob=True, top_logprobs_num=20, **form)]


def source(num_chars, seed=0, **alphabet):
    params = {"max_new_tokens": 8, "json_schema": _record(**{f"a{seed}": _VERBATIM})}
    return [_generate(params, source=_words(num_chars, seed, **alphabet))]


def chinese_source(num_chars):
    return source(num_chars, letters=[chr(code) for code in range(0x4E00, 0x5E00)])


def sources(count):
    return [request for seed in range(count) for request in source(100_000, seed)]


def held_sources(count, num_chars):
    """Requests that each hold a source for as long as they are let run."""
    params = {"max_new_tokens": 8000, "json_schema": _array(_VERBATIM, 2000)}
    return [_generate(params, source=_words(num_chars, seed)) for seed in range(count)]


def grammars(count):
    return [_generate([{"max_new_tokens": 1, "json_schema": {"const": i}} for i in range(count)], text=["a"] * count)]


def wide_schema(count, salt=""):
    properties = {f"p{salt}_{i}": {"type": "string", "maxLength": i % 100 + 1} for i in range(count)}
    return [_generate({**_SHORT, "json_schema": {"type": "object", "properties": properties}})]


def wide_schemas(count):
    salt = random.getrandbits(32)  # Or the cache would answer.
    return [request for number in range(count) for request in wide_schema(1000, f"{salt}_{number}")]


def _extract(text="a", schema=None, **fields):
    schema = schema or _record(a={"type": "boolean"})
    return [post({"text": text, "json_schema": schema, **fields}, "/extract")]


def extract_examples(count):
    return _extract(examples=[[f"Document {i}.", {"a": True}] for i in range(count)], shots=2)


def extract_backtracking(count):
    schema = {"type": "array", "items": {"type": "string", "pattern": _BACKTRACKS}}
    examples = [["a", ["a" * 24 + "c"] * count]]
    return _extract(schema=json.dumps(schema), examples=examples, sampling_params={"max_new_tokens": 16})


def extract_chunks(count):
    """Each paragraph nearly fills a chunk, and has no place where the next chunk could begin."""
    return _extract("\n\n".join(["one-two-" * 12 + "end."] * count), chunk_tokens=64)


def web_pages(count):
    return [Post("/convert?name=page.html", b"<p>one <b>two</b></p>" * 200_000)] * count
