"""Logit processors with which a test decides what the model prefers, or makes it slow or faulty."""

import time

import torch


def script(logits, output_ids, params):
    """Prefer `ids[i]` as output token i. A grammar still wins. `delay` slows each step, and `fail_at` raises."""
    position = len(output_ids)
    time.sleep(params.get("delay", 0))
    if position == params.get("fail_at"):
        raise RuntimeError("the script failed")
    if position == params.get("nan_at"):
        return torch.full_like(logits, float("nan"))
    ids = params.get("ids", [])
    if position < len(ids):
        logits[ids[position]] += 1e4
    return logits


PROCESSORS = {"script": "tests.server.scripted:script"}


def scripted(tokenizer, *pieces, end=True, **params):
    """The fields of a /generate body that make a model write these pieces and then end.

    A piece is a token id, or text for the tokenizer to spell. `params` are sampling parameters, but for those that
    `script` takes. Under a grammar, start the engine with disable_jump_forward, lest it spell forced text otherwise.
    """
    ids = []
    for piece in pieces:
        ids += [piece] if isinstance(piece, int) else tokenizer.encode(piece, add_special_tokens=False)
    custom = {name: params.pop(name) for name in ("delay", "fail_at", "nan_at") if name in params}
    custom["ids"] = [*ids, tokenizer.eos_token_id] if end else ids
    return {
        "custom_logit_processor": "script",
        "sampling_params": {"temperature": 0, "custom_params": custom, **params},
    }


def slow(**fields):
    """A /generate body that would take twenty seconds."""
    params = {"ignore_eos": True, "max_new_tokens": 2000, "custom_params": {"delay": 0.01}}
    return {"text": "Go on", "custom_logit_processor": "script", "sampling_params": params, **fields}
