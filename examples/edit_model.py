"""Read an MLP's weights in a running engine, replace its `forward`, and put it back.

python examples/edit_model.py
"""

import torch

from structgen import Engine

LAYER = 11
PROMPT = "The capital of France is"
GREEDY = {"temperature": 0, "max_new_tokens": 12}


def weight_norms(model):
    mlp = model.model.layers[LAYER].mlp
    return {name: round(weight.norm().item(), 1) for name, weight in mlp.named_parameters()}


def silence(model):
    model.model.layers[LAYER].mlp.forward = torch.zeros_like


def restore(model):
    del model.model.layers[LAYER].mlp.forward


with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    print("weights: ", engine.apply_model(weight_norms))
    print("as it is:", repr(engine.generate(PROMPT, GREEDY)["text"]))
    engine.apply_model(silence)
    print("silenced:", repr(engine.generate(PROMPT, GREEDY)["text"]))
    engine.apply_model(restore)
    print("restored:", repr(engine.generate(PROMPT, GREEDY)["text"]))
