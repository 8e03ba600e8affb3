"""Runs prompts through the engine's core in each way that could disturb a model, and compares with transformers."""

from dataclasses import replace

import pytest
import torch

from structgen.engine.core.drafts.guesser import Guesser
from structgen.engine.ipc.messages import LogprobOptions
from tests.engine.core.driver import Driver, spec
from tests.engine.core.step_costs import set_shifts, set_step_cost
from tests.models import tiny
from tests.models.driver import assert_close

NEW_TOKENS = 12
_COLUMNS = LogprobOptions(0, tuple(range(3, tiny.VOCAB, 4)))
_PAGE = 4


def check_through_core(folder, prompts, logits_of, tolerance=3e-4, **settings):
    """Chunked prefill, batched decoding, a warm prefix cache, preemption, right and wrong guesses, and two shifts.

    `prompts` are (ids, images), at least two of them and each over 36 tokens. `logits_of(index, ids)` gives
    transformers' logits at each position of that prompt with its output. The folder has a tokenizer.
    """
    pages = [-(-(len(ids) + NEW_TOKENS) // _PAGE) for ids, _ in prompts]
    common = {"dtype": "float32", "device": tiny.DEVICE, "page_size": _PAGE, "chunked_prefill_size": 13}
    common |= {"max_running_requests": 16, "max_total_tokens": _PAGE * (3 * sum(pages) + 8)}

    def run(driver, salt=""):
        options = {"logprobs": _COLUMNS, "ignore_eos": True, "cache_salt": salt}
        return driver.run(*(replace(spec(ids, NEW_TOKENS, **options), images=images) for ids, images in prompts))

    def check(outcomes):
        for outcome, first, logprobs in zip(outcomes, cold, expected, strict=True):
            assert outcome.tokens == first.tokens
            found = [[logprob for logprob, _ in position.chosen] for position in outcome.logprobs]
            assert_close(torch.tensor(found), logprobs, tolerance)

    with pytest.MonkeyPatch.context() as patch, Driver(str(folder), **common | settings) as driver:
        set_step_cost(patch, fixed_s=0.0, token_s=1.0)
        cold, expected = run(driver), []
        for index, ((ids, _), outcome) in enumerate(zip(prompts, cold, strict=True)):
            with torch.no_grad():
                logits = logits_of(index, ids + outcome.tokens)[len(ids) - 1 : -1, : driver.core.info.vocab_size]
            assert outcome.tokens == logits.argmax(-1).tolist()
            expected.append(logits.log_softmax(-1)[:, _COLUMNS.token_ids])
        check(cold)

        check(warm := run(driver))
        assert all(outcome.cached_tokens >= 32 for outcome in warm)

        with pytest.MonkeyPatch.context() as meanwhile:
            _preempt_each_once(meanwhile, driver.core._work._scheduler)
            check(preempted := run(driver, "preempted"))
        assert all(outcome.num_preemptions for outcome in preempted)

        set_step_cost(patch, fixed_s=60.0, token_s=0.2)
        _guess_partly_wrong(patch, [ids + outcome.tokens for (ids, _), outcome in zip(prompts, cold, strict=True)])
        before = driver.call("stats").guesses
        check(drafted := run(driver, "drafted"))
        assert 0 < sum(outcome.num_drafted for outcome in drafted) < driver.call("stats").guesses - before

        overlapped = set_shifts(patch)
        check(run(driver, "in shifts"))
        assert any(overlapped)
        driver.core._work._scheduler.audit()


def _preempt_each_once(patch, scheduler):
    plan = scheduler.plan

    def preempt_and_plan(*args):
        for sample in list(scheduler.running):
            if sample.num_output >= 3 and not sample.num_preemptions:
                scheduler._preempt(sample)
        return plan(*args)

    patch.setattr(scheduler, "plan", preempt_and_plan)


def _guess_partly_wrong(patch, sequences):
    """The guess at every fourth place is wrong."""

    def begin(guesser, tokens, forced):
        guesser.rest = list(enumerate(next(own for own in sequences if own[: len(tokens)] == tokens)))[len(tokens) :]
        return follow(guesser, None, forced)

    def follow(guesser, token, forced):
        at, token = guesser.rest.pop(0)
        return [(0.99, token if at % 4 else 3 + (token == 3))]

    patch.setattr(Guesser, "begin", begin)
    patch.setattr(Guesser, "follow", follow)
