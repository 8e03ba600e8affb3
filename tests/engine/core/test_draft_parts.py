"""What drafts cost, what they remember and which pages they touch. No model runs here."""

import random
from dataclasses import replace

import pytest

from structgen.engine.core.drafts.account import Account, Ledger, Terms
from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.drafts.foresight import Foresight
from structgen.engine.core.drafts.guesser import Guesser
from structgen.engine.core.drafts.history import Histories, History
from structgen.engine.core.drafts.step_cost import StepCost
from structgen.engine.core.drafts.token_text import BREAK, as_text
from structgen.engine.core.sample import Settled
from structgen_grammars import GrammarCompiler
from tests.engine.core.driver import spec
from tests.engine.core.test_scheduler import PretendModel, sample, scheduler


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return GrammarCompiler(tokenizer).vocabulary


@pytest.mark.parametrize(("fixed_s", "token_s"), [(0.005, 2e-5), (0.06, 0.006), (0.0, 0.01)])
def test_the_cost_of_a_step_is_learnt_through_noise_and_stalls(fixed_s, token_s):
    rng, cost = random.Random(0), StepCost()
    for step in range(400):
        size = rng.choice([1, 2, 3, 7, 12, 40, 600])
        cost.note(size, (fixed_s + size * token_s) * rng.uniform(0.9, 1.1) + 5.0 * (step % 90 == 0))
    assert cost.token_s == pytest.approx(token_s, rel=0.25)
    assert cost.fixed_s == pytest.approx(fixed_s, rel=0.25, abs=token_s / 2)


def test_a_sample_in_debt_is_tried_rarely_until_it_hits_again():
    terms = Terms(1.0, 0.1, 99, 99, 1.0)
    account, steps = Account(Ledger(), terms), [(0.6, 0)] * 14 + [(0.0, 3)] * 2
    periods = [account.book(cost_s, terms, num_hits) or account.period for cost_s, num_hits in steps]
    assert periods[0] == periods[-1] == 1 and periods[:-2] == sorted(periods[:-2]) and periods[-3] == 32


def test_a_sample_that_never_hits_is_tried_rarely_though_its_tries_are_cheap():
    terms = Terms(1.0, 0.1, 99, 99, 1.0)
    account = Account(Ledger(), terms)
    periods = [account.book(0.001, terms, num_hits) or account.period for num_hits in [0] * 40 + [1]]
    assert periods[4] == periods[-1] == 1 and periods[-2] == 32


def test_short_samples_start_in_debt_while_their_kind_loses_at_this_load():
    ledger, crowded, alone = Ledger(), Terms(1.0, 0.1, 99, 99, 1.0), Terms(16.0, 0.1, 99, 99, 1.0)
    opening = []
    for _ in range(40):
        account = Account(ledger, crowded)
        opening.append(account.period)
        account.book(3.0, crowded, num_hits=1)
    assert opening[:5] == [1] * 5 and opening[-1] == 32
    assert Account(ledger, alone).period == 1
    for _ in range(10):
        Account(ledger, crowded).book(1.0, crowded, num_hits=8)
    assert Account(ledger, crowded).period == 1


def test_a_kind_that_has_lost_is_tried_again_after_a_while():
    ledger, terms = Ledger(), Terms(1.0, 0.1, 99, 99, 1.0)
    Account(ledger, terms).book(200.0, terms)
    opening = [Account(ledger, terms).period for _ in range(100)]
    assert opening[0] == 32 and opening[-1] == 1


def test_what_a_spot_forces_is_foreseen_only_while_it_is_nearly_always_the_same():
    foresight, usual, other = Foresight(), Settled([1, 2]), Settled([3])

    def after(*results):
        for settled in results:
            foresight.note(("", 7), settled)
        return foresight.at(("", 7))

    assert after(usual) is None
    assert after(*[usual] * 30, other) == usual
    assert after(*[usual, other] * 5) is None
    assert after(*[other] * 5) == other


def test_new_outputs_are_recalled_at_once_by_a_lone_sample_and_soon_by_many(vocabulary):
    history = History(vocabulary)
    for _ in range(100):
        history.add([1], 0)
    history.refresh(16)
    history.add([2], 0)
    history.refresh(16)
    assert history.recall.text == (BREAK + as_text([1])) * 100
    history.refresh(1)
    assert history.recall.text.endswith(as_text([2]))


def test_histories_are_bounded(vocabulary):
    histories, first = Histories(vocabulary), spec([1])
    history = histories.of(first)
    for number in range(600):
        history.add([9, *[0xD800 + number] * 5000], 1)  # Some ids are those of surrogates.
    history.refresh(1)
    assert len(history.recall.text) == 16_384 and history.recall.text.endswith(BREAK + as_text([0xD800 + 599] * 1024))
    for number in range(64):
        histories.of(replace(first, cache_salt=str(number)))
    assert histories.of(first) is not history


def best_guess(vocabulary, history, prompt, output, **fields):
    history.refresh(1)
    prompt_ids = vocabulary.encode(prompt)
    guesser = Guesser(replace(spec(prompt_ids), **fields), 0, history, vocabulary)
    chance, token = guesser.begin(prompt_ids + vocabulary.encode(output))[0]
    return vocabulary.token_bytes(token), chance, guesser


def test_a_value_is_copied_although_its_tokens_differ_from_the_documents(vocabulary):
    assert (
        best_guess(vocabulary, History(vocabulary), b"Sold by Green Valley Farm", b'{"shop": "Green')[0] == b" Valley"
    )


def test_an_earlier_value_that_the_document_mentions_beats_a_commoner_one(vocabulary):
    history = History(vocabulary)
    for fruit in (b"apple", b"apple", b"lemon", b"apple"):
        history.add(vocabulary.encode(b'{"fruit": "%s"}' % fruit), 0)
    assert best_guess(vocabulary, history, b"Some fruit", b'{"fruit": "')[0] == b"apple"
    assert b"lemon".startswith(best_guess(vocabulary, history, b"A Lemon, please", b'{"fruit": "')[0])


def test_a_kind_of_clue_that_keeps_missing_loses_its_credit(vocabulary):
    history, chances = History(vocabulary), []
    prompt, output = b"the quick brown fox jumps", b"the quick brown fox"
    for _ in range(30):
        _, chance, guesser = best_guess(vocabulary, history, prompt, output)
        guesser.take_lesson().learn([*vocabulary.encode(prompt), *vocabulary.encode(output), 7])
        chances.append(chance)
    assert chances[0] > 0.8 and chances[-1] < 0.15


@pytest.mark.parametrize("seed", range(15))
def test_no_sample_ever_reads_the_keys_of_a_wrong_guess(seed):
    rng, model = random.Random(seed), PretendModel()
    live = [sample([7] * rng.randint(1, 14), rng.randint(2, 16)) for _ in range(20)]
    under_test = scheduler(*live, num_slots=3, num_pages=rng.randint(9, 20), rope_switch=rng.choice([None, 18]))
    num_kept = num_dropped = 0
    while live:
        plan, drafts = under_test.plan(), {}
        for each in plan.last_rows():
            if tokens := rng.choices([7, 7, 7, 8], k=min(rng.randint(0, 9), under_test.room_for_draft(each))):
                drafts[each] = Draft(len(each.tokens), tokens, [0])
        plan = under_test.add_drafts(plan, drafts)
        for each, draft in plan.drafts.items():
            each.tokens += draft.tokens
            assert each.position_offset == under_test._position_offset(each)
        model.run(plan)
        for each in plan.last_rows():
            if draft := plan.drafts.get(each):
                kept = [*draft.tokens, 8].index(8)
                num_kept, num_dropped = num_kept + kept, num_dropped + len(draft.tokens) - kept
                del each.tokens[draft.start + kept :]
                each.num_computed = len(each.tokens)
            each.tokens.append(7)
            if not each.room:
                under_test.remove(each)
                live.remove(each)
        under_test.drop_drafts(plan)
        under_test.audit()
    assert num_kept and num_dropped and under_test.pool.num_available == under_test.pool.capacity
