import copy

import pytest
import torch
from torch import nn

from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, assert_close, reference_logits, typical_error


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def layer(model):
    return model.model.layers[0]


WEIGHT_EDITS = {
    "in place": lambda model: layer(model).self_attn.k_proj.weight.mul_(3),
    "through data": lambda model: layer(model).mlp.up_proj.weight.data.zero_(),
    "new parameter": lambda model: setattr(
        layer(model).mlp.gate_proj, "weight", nn.Parameter(-layer(model).mlp.up_proj.weight)
    ),
    "norm": lambda model: model.model.norm.weight.add_(1),
    "head": lambda model: model.lm_head.weight.neg_(),
    "rope": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
}
CODE_EDITS = {
    "forward hook": lambda model: layer(model).self_attn.v_proj.register_forward_hook(lambda m, x, y: -y),
    "pre-hook": lambda model: layer(model).mlp.register_forward_pre_hook(lambda m, x: x[0] * 2),
    "replaced method": lambda model: setattr(layer(model).mlp, "forward", torch.zeros_like),
    "replaced module": lambda model: setattr(layer(model), "mlp", Doubled(layer(model).mlp)),
    "activation": lambda model: setattr(layer(model).mlp, "act_fn", nn.Tanh()),
    "attribute": lambda model: setattr(layer(model).self_attn, "scaling", 2.0),
    "embedding hook": lambda model: model.model.embed_tokens.register_forward_hook(lambda m, x, y: y.flip(-1)),
    "head hook": lambda model: model.lm_head.register_forward_hook(lambda m, x, y: y + 1),
    "replaced head": lambda model: setattr(model, "lm_head", Doubled(model.lm_head)),
    "outermost hook": lambda model: model.register_forward_hook(lambda m, x, y: type(y)(logits=y.logits + 1)),
}


@pytest.mark.parametrize("name", WEIGHT_EDITS | CODE_EDITS)
def test_an_edit_has_the_effect_that_it_has_in_transformers(saved, name):
    folder, reference = saved("llama")
    edit, edited, model = (WEIGHT_EDITS | CODE_EDITS)[name], copy.deepcopy(reference), tiny.load(folder)
    with torch.no_grad():
        edit(edited)
    with torch.inference_mode():
        model.apply(edit)
    assert typical_error(reference_logits(edited), reference_logits(reference)) > 0.02
    assert_close(Driver(model).run(), reference_logits(edited))
    assert (model.is_fused and model.graph_safe) == (name in WEIGHT_EDITS)


def test_a_method_replaced_on_the_class_takes_effect(saved, monkeypatch):
    folder, reference = saved("llama")
    model = tiny.load(folder)
    model.apply(lambda module: monkeypatch.setattr(type(layer(module).mlp), "forward", lambda self, x: x))
    assert_close(Driver(model).run(), reference_logits(reference))


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
def test_a_function_can_read_and_run_the_model_at_no_cost_to_speed(saved, family):
    folder, reference = saved(family)
    model = tiny.load(folder)
    before = (model.is_fused, model.graph_safe)
    [logits] = model.apply(lambda module: module(torch.tensor(SEQUENCES[:1], device=module.device)).logits[0].cpu())
    assert_close(logits, reference_logits(reference)[0])
    assert (model.is_fused, model.graph_safe) == before
    assert_close(Driver(model).run(), reference_logits(reference))


def test_removing_a_hook_brings_back_the_fused_layers(saved):
    model, calls = tiny.load(saved("llama")[0]), []
    [handle] = model.apply(lambda module: layer(module).register_forward_hook(lambda *_: calls.append(1)))
    Driver(model).run([(1, 1, 1)] * 3)
    model.apply(lambda _: handle.remove())
    Driver(model).run([(1, 1, 1)])
    assert len(calls) == 3
    assert model.is_fused and model.graph_safe


def test_edits_made_before_a_failure_take_effect(saved):
    model = tiny.load(saved("llama")[0])
    with pytest.raises(ZeroDivisionError):
        model.apply(lambda module: module.lm_head.weight.zero_().numel() / 0)
    assert not torch.cat(Driver(model).run()).any()


def test_merged_projections_share_the_modules_memory(saved):
    attention = layer(tiny.load(saved("llama")[0], dtype="bfloat16").module).self_attn
    assert attention.k_proj.weight.data_ptr() == attention.q_proj.weight.data_ptr() + attention.q_proj.weight.nbytes
