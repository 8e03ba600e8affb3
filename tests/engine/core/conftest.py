import json

import pytest

from structgen_grammars import Constraint, GrammarCompiler
from tests.engine.core.driver import Driver


def prefer(logits, output_ids, params):
    """Make the listed tokens the likeliest, the first most, even where they are masked."""
    for rank, token in enumerate(params["tokens"]):
        logits[token] = 1000.0 - 100.0 * rank
    return logits


def misbehave(logits, output_ids, params):
    if len(output_ids) < 2:
        return logits
    if params["how"] == "raise":
        raise KeyError("no such thing")
    return {"nan": logits * float("nan"), "ban": logits - float("inf"), "shape": logits[:5]}[params["how"]]


@pytest.fixture(scope="package")
def driver(tiny_model_dir):
    processors = {"prefer": prefer, "misbehave": f"{__name__}:misbehave"}
    with Driver(tiny_model_dir, dtype="float32", max_running_requests=64, logit_processors=processors) as running:
        yield running


@pytest.fixture(scope="package")
def lower(tokenizer):
    compiler = GrammarCompiler(tokenizer)

    def lower_constraint(kind, source, **options):
        return compiler.lower(Constraint(kind, source if isinstance(source, str) else json.dumps(source), **options))

    return lower_constraint


@pytest.fixture(scope="package")
def reference(tiny_model_dir):
    """The tiny model's logits at each position of some tokens, by transformers alone."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model_dir, dtype=torch.float32).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0]
