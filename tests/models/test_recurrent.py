"""Families with recurrent layers, through the engine."""

import copy
import math

import pytest
import torch
import transformers

from structgen.engine.core.drafts import drafter
from structgen.engine.core.drafts.check import DraftCheck
from structgen.engine.core.drafts.foresight import Foresight
from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.sample import Settled
from structgen.engine.ipc.messages import LogprobOptions
from structgen_grammars import Constraint, GrammarCompiler
from tests.engine.core.driver import Driver as CoreDriver
from tests.engine.core.driver import spec
from tests.engine.core.step_costs import set_step_cost
from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, assert_close, reference_logits
from tests.models.through_core import check_through_core

_generator = torch.Generator().manual_seed(0)
OPENING, *TEXTS = (torch.randint(3, tiny.VOCAB, (size,), generator=_generator).tolist() for size in (64, 9, 14, 5))
END_OF_TURN = 2


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe"])
def test_logits_match_whatever_the_engine_does(saved, family):
    folder, reference = saved(family, with_tokenizer=True)
    prompts = [(OPENING[:40] + TEXTS[0], ()), (OPENING[:40] + TEXTS[1], ()), (OPENING[20:], ())]
    check_through_core(folder, prompts, lambda _, ids: reference(torch.tensor([ids]), use_cache=False).logits[0])


@pytest.fixture(scope="module")
def driver(saved):
    with CoreDriver(
        str(saved("qwen3_5", with_tokenizer=True)[0]), dtype="float32", page_size=4, max_total_tokens=2048
    ) as running:
        yield running


def test_prompts_that_arrive_together_compute_their_opening_once(driver):
    outcomes = driver.run(*(spec(OPENING + text, 1, cache_salt="together") for text in TEXTS))
    assert [outcome.cached_tokens for outcome in outcomes] == [0, 64, 64]


@pytest.mark.parametrize(("last", "cached"), [(END_OF_TURN, [0, 64, 64]), (7, [0, 0, 64])])
def test_an_opening_that_is_met_one_prompt_at_a_time(driver, last, cached):
    """Unless it is a turn of its own, only the second prompt shows where it ends."""
    prompts = [[*OPENING[:-1], last, *text, END_OF_TURN, 5] for text in TEXTS]
    assert [driver.one(prompt, 1, cache_salt=str(last)).cached_tokens for prompt in prompts] == cached


def test_prompt_logprobs_are_right_beside_a_snapshot(driver, saved):
    prompt = OPENING + TEXTS[1]
    driver.one(prompt, 1)
    scored = driver.one(prompt, 1, logprobs=LogprobOptions(0, prompt_start=40)).prompt_logprobs
    logprobs = saved("qwen3_5")[1](torch.tensor([prompt])).logits[0].detach().log_softmax(-1)
    expected = logprobs[range(40, len(prompt) - 1), prompt[41:]]
    assert_close(torch.tensor([position.logprob for position in scored[1:]]), expected)


def test_a_draft_that_gets_no_draw_leaves_the_state_right(driver, monkeypatch):
    """As when its masks are late."""
    prompt = TEXTS[0] * 4
    options = {"ignore_eos": True, "logit_bias": dict.fromkeys(TEXTS[0], 9.0), "logprobs": LogprobOptions(0)}
    set_step_cost(monkeypatch, fixed_s=0.0, token_s=1.0)
    plain = driver.one(prompt, 24, **options)
    dropped = []

    def drop_all(check, built):
        dropped.extend(check._open)
        for rows in check._open.values():
            rows.clear()
        return []

    set_step_cost(monkeypatch, fixed_s=60.0, token_s=0.2)
    monkeypatch.setattr(DraftCheck, "take_masks", drop_all)
    late = driver.one(prompt, 24, **options)
    assert dropped
    assert late.tokens == plain.tokens
    assert_close(*([position.logprob for position in each.logprobs] for each in (late, plain)))


def test_a_draft_that_opens_with_wrongly_foreseen_text_changes_no_output(driver, saved, monkeypatch):
    """No checkpoint is left, so the draw comes from the row of the sample's own last token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved("qwen3_5", with_tokenizer=True)[0])
    options = {"constraint": GrammarCompiler(tokenizer).lower(Constraint("regex", "[a-z]{30}"))}
    set_step_cost(monkeypatch, fixed_s=0.0, token_s=1.0)
    plain = driver.one(TEXTS[0], 12, **options)
    foreseen = []
    set_step_cost(monkeypatch, fixed_s=60.0, token_s=0.2)
    monkeypatch.setattr(Foresight, "at", lambda _, spot: foreseen.append(spot) or Settled([5]))
    monkeypatch.setattr(AcceptTiming, "defers", lambda *_: True)
    monkeypatch.setattr(drafter, "_HURRY_BELOW_S", math.inf)
    monkeypatch.setattr(driver.core._work._drafter, "_overlaps", True)  # As on a GPU.
    misled = driver.one(TEXTS[0], 12, **options)
    assert foreseen
    assert misled.tokens == plain.tokens


@pytest.mark.parametrize(("family", "name"), [("qwen3_5", "linear_attn"), ("lfm2", "conv")])
def test_a_recurrent_layer_keeps_its_states_under_a_wrapped_forward(saved, family, name):
    def wrap(module):
        mixer = getattr(module.model.layers[0], name)
        inner = mixer.forward
        mixer.forward = lambda *args, **kwargs: 2 * inner(*args, **kwargs)

    folder, reference = saved(family)
    model, edited = tiny.load(folder), copy.deepcopy(reference)
    wrap(edited)
    model.apply(wrap)
    assert_close(Driver(model).run(), reference_logits(edited))
    ids = torch.tensor(SEQUENCES[:1], device=model.device)
    assert_close(model.apply(lambda module: module(ids).logits[0].cpu()), reference_logits(edited)[:1])


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_an_adapter_and_an_edit(saved, tmp_path, family):
    folder, reference = saved(family)
    adapted = tiny.save_peft_adapter(reference, tmp_path, r=2, target_modules="all-linear")
    model = tiny.load(folder, lora_paths={"a": str(tmp_path)})
    assert_close(Driver(model, adapters=[0, 0, 0]).run(), reference_logits(adapted))
    ids = torch.tensor(SEQUENCES[:1], device=model.device)
    (called,) = model.apply(lambda module: module(ids).logits[0].cpu())
    assert_close(called, reference_logits(reference)[0])
    assert_close(Driver(model, adapters=[-1, -1, -1]).run(), reference_logits(reference))
