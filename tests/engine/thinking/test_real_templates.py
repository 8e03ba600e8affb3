"""An extraction's prompt, as the engine makes it with each real chat template."""

import pytest

from structgen.client.extract.examples import Examples
from structgen.client.extract.prompt import Prompt
from structgen.client.extract.schemas import Schema
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.tuned import TunedPrompt
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.intake.thoughts import native_chat
from structgen.engine.wire.requests import ChatOptions, Message
from structgen.training.lessons import Teacher
from structgen.training.passages import Passage
from structgen_grammars import GrammarCompiler
from tests.real_templates import ALL_NAMES, NAMES, tokenizer_for

SCHEMA = Schema({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]})
EXAMPLES = [("We flew to Oslo.", {"city": "Oslo"}), ("Rome was hot.", {"city": "Rome"})]
OPENERS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>", "<|channel|>analysis": "<|end|>"}
ENDINGS = {  # Under a constraint, and when thinking is asked for.
    "qwen3": ("assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"),
    "qwen3_5_think": ("assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"),
    "qwen3_5_nothink": ("assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"),
    "qwen3_thinking_2507": ("assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"),
    "qwen3_instruct_2507": ("assistant\n", "assistant\n"),
    "deepseek_r1_distill": ("\uff5c><think>\n\n</think>\n\n", "\uff5c><think>\n"),
    "deepseek_r1_distill_v2": ("\uff5c><think>\n\n</think>\n\n", "\uff5c><think>\n"),
    "deepseekv3_v3": ("Assistant\uff5c>", "Assistant\uff5c>"),
    "deepseekv3_v5": ("\uff5c></think>", "\uff5c><think>"),
    "gemma4_v5": ("model\n", "model\n<|channel>thought\n"),
    "gemma4_v10": ("model\n<|channel>thought\n<channel|>", "model\n<|channel>thought\n"),
    "gptoss": ("assistant<|channel|>final<|message|>", "assistant<|channel|>analysis<|message|>"),
    "lfm2_2_5": ("assistant\n", "assistant\n<think>"),
    "lfm2_2_5_v3": ("assistant\n<think></think>", "assistant\n<think>"),
    "mistral_medium_3_5": ("[/INST]", "[/INST][THINK]"),
}


def prompt_of(encoder, turns, budget=None, **variables):
    messages = [Message(**turn) for turn in turns]
    chat = native_chat(encoder.template, ChatOptions(template_kwargs=variables), budget, constrained=True)
    return encoder.encode_chat(messages, chat, encoder.render(messages, chat))


def extraction(document):
    examples = Examples(EXAMPLES, None, SCHEMA, Spelling(SCHEMA))
    return Prompt(SCHEMA, "Name the city in English.").messages(document, examples.fixed)


def assert_all_in_order(turns, text):
    for turn in turns:
        _, found, text = text.partition(turn["content"])
        assert found, turn


@pytest.mark.parametrize("name", [name for name in ALL_NAMES if not name.startswith("glm")])
def test_an_extraction_has_one_bos_no_open_thought_and_every_message(name):
    tokenizer = tokenizer_for(name)
    encoder, turns = PromptEncoder(tokenizer), extraction("Off to Wien.")
    ids = prompt_of(encoder, turns)
    text = tokenizer.decode(ids)
    assert len(turns) == 5
    assert_all_in_order(turns, text)
    if tokenizer.bos_token:
        assert (ids[0], ids.count(tokenizer.bos_token_id)) == (tokenizer.bos_token_id, 1)
        assert encoder.encode(text) == ids
    ending = text.partition("Off to Wien.")[2]
    assert all(ending.rfind(opener) <= ending.rfind(closer) for opener, closer in OPENERS.items())
    if name in ENDINGS:
        closed, opened = ENDINGS[name]
        assert text.endswith(closed)
        assert tokenizer.decode(prompt_of(encoder, turns, enable_thinking=True)).endswith(opened)
    if name not in NAMES:
        return

    added = tokenizer.get_added_vocab()
    turns = extraction(f"Off to {' '.join(added)} Wien.")
    with_markup = prompt_of(encoder, turns)
    assert_all_in_order(turns, tokenizer.decode(with_markup))
    assert [one for one in with_markup if one in added.values()] == [one for one in ids if one in added.values()]

    roles = ("system", "developer", "user", "assistant", "system", "user", "assistant", "user", "developer")
    turns = [{"role": role, "content": f"Message {index}."} for index, role in enumerate(roles)]
    text = tokenizer.decode(prompt_of(encoder, turns))
    assert all(text.count(turn["content"]) == 1 for turn in turns)


@pytest.mark.parametrize(
    ("name", "sign"),
    [("gemma4_v5", "<|think|>"), ("mistral_medium_3_5", '"reasoning_effort": "high"')],
)
def test_asking_for_thinking_works_the_templates_own_switch(name, sign):
    tokenizer = tokenizer_for(name)
    encoder, turns = PromptEncoder(tokenizer), extraction("Off to Wien.")
    assert sign not in tokenizer.decode(prompt_of(encoder, turns))
    for variables in ({"enable_thinking": True}, {"thinking": True}, {"reasoning_effort": "high"}):
        assert sign in tokenizer.decode(prompt_of(encoder, turns, **variables))


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v5"])
def test_a_budget_of_0_outweighs_the_switch_and_null_says_nothing(name):
    encoder, turns = PromptEncoder(tokenizer_for(name)), extraction("Off to Wien.")
    assert prompt_of(encoder, turns, 0, enable_thinking=True) == prompt_of(encoder, turns)
    for budget in (None, 5):
        assert prompt_of(encoder, turns, budget, enable_thinking=None) == prompt_of(encoder, turns, budget)


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "gptoss", "mistral_large_4", "mistral_medium_3_5"])
def test_no_effort_turns_thinking_off_whatever_efforts_the_template_knows(name):
    encoder, turns = PromptEncoder(tokenizer_for(name)), extraction("Off to Wien.")
    assert prompt_of(encoder, turns, reasoning_effort="none") == prompt_of(encoder, turns)


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "gptoss"])
def test_a_template_that_does_not_know_the_effort_none_is_not_given_it_on_the_chat_route(name):
    encoder, messages = PromptEncoder(tokenizer_for(name)), [Message(role="user", content="Off to Wien.")]
    plain = encoder.render(messages, ChatOptions())
    assert encoder.render(messages, ChatOptions(template_kwargs={"reasoning_effort": "none"})) == plain


def test_markers_of_no_known_family_are_learnt_from_the_template_and_the_tokenizer():
    template = (
        "{% for m in messages %}{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>\n{% endif %}"
        "{{ m.content }}{% endfor %}"
    )
    tokenizer = tokenizer_for("qwen2")
    assert PromptEncoder(tokenizer, template).template.habits is None
    tokenizer.add_tokens(["<muse>", "</muse>"])
    markers = PromptEncoder(tokenizer, template).template.habits.markers
    assert (markers.opener, markers.pad, markers.closer, markers.gap) == ("<muse>", "", "</muse>", "\n")


@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "gemma4_v10", "gptoss"])
def test_a_lesson_has_the_prompt_that_serving_renders(name):
    encoder = PromptEncoder(tokenizer_for(name))
    teacher = Teacher(SCHEMA, None, encoder, GrammarCompiler(encoder.tokenizer))
    lesson = teacher.lesson(Passage("To Rome", {"city": "Rome"}, "To Rome"))
    served = PromptEncoder(tokenizer_for(name), variables={"enable_thinking": True, "reasoning_effort": "low"})
    messages = [Message(**turn) for turn in TunedPrompt(SCHEMA, teacher.opening).messages("To Rome")]
    chat = native_chat(served.template, ChatOptions(is_tuned=True), constrained=True)
    assert encoder.tokenizer.decode(lesson.tokens).startswith(served.render(messages, chat) + '{"city": "Rome')
