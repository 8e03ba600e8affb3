"""Values at the edge of what is allowed are answered, in any combination."""

import random
from concurrent.futures import ThreadPoolExecutor

TINY = 5e-324
PARAMS = {
    "temperature": [0, TINY, 1e-6, 1.1e-6, 1e38, 1e308],
    "top_p": [TINY, 1e-9, 1 - 1e-16],
    "top_k": [1, 49152, 2**31 - 1, 2**31, 10**30],
    "min_p": [TINY, 1],
    "frequency_penalty": [-2, 2, TINY],
    "presence_penalty": [-2, 2],
    "repetition_penalty": [TINY, 1e-38, 2],
    "logit_bias": [{"0": 1e30, "49151": 1e30}, {"2": -1e30}, {"2": 1e30}, {"007": 1, "7": 2}],
    "sampling_seed": [-(2**63), 2**63 - 1],
    "min_new_tokens": [3],
    "stop": ["\0", "\ufffd", ["", "e"]],
    "stop_regex": ["(?s).", r"\b\w$"],
    "stop_token_ids": [[0, 49151, 0], list(range(0, 49152, 3))],
    "stream_interval": [10**30],
    "no_stop_trim": [True],
    "ignore_eos": [True],
    "skip_special_tokens": [False],
    "n": [2],
    "regex": ["(?s).*", "[^a]{2}", "a?"],
}
FIELDS = {
    "text": ["\0", " ", "<|im_end|>", ["\U0010ffff", "\ufeff"]],
    "stream": [True],
    "return_logprob": [True, True],
    "top_logprobs_num": [1, 1024],
    "logprob_start_len": [0, 1],
    "token_ids_logprob": [[], [0, 0, 49151]],
    "return_text_in_logprobs": [True],
    "cache_salt": ["\0"],
    "source": [""],
}


def pick(rng, choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}


def extreme_body(seed):
    rng = random.Random(seed)
    return {"text": "a", **pick(rng, FIELDS), "sampling_params": {"max_new_tokens": 3, **pick(rng, PARAMS)}}


def fault(server, seed):
    response = server.http.post("/generate", json=extreme_body(seed))
    if response.status_code != 200 or '{"error":' in response.text:
        return seed, response.text[-300:]
    # orjson writes NaN and the infinities as null, which only the prompt's first logprob may be.
    return (seed, "a logprob is not finite") if '"output_token_logprobs":[[null' in response.text else None


def test_extreme_values(served):
    with ThreadPoolExecutor(8) as pool:
        assert list(filter(None, pool.map(lambda seed: fault(served, seed), range(60)))) == []
