"""What is learnt from a chat template, and what is written into the messages where it falls short."""

import asyncio
import copy
from typing import get_args

import pytest

from structgen.engine.async_engine import ChatProfile
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.wire.requests import ChatOptions, Message
from structgen.server.config import ServerConfig
from structgen.server.openai import call_families
from structgen.server.openai.conversation import fit_conversation
from structgen.server.openai.requests import ChatRequest
from structgen.server.openai.template_probe import probe_template
from structgen.server.openai.tools import tool_use
from tests.server.openai import templates
from tests.server.openai.puppet import ADD


class Renderer:
    """As much of a backend as a probe needs."""

    def __init__(self, tokenizer, template):
        self.encoder = PromptEncoder(copy.copy(tokenizer), template)

    async def render_chat(self, messages, chat):
        return self.encoder.render([Message(**message) for message in messages], chat)

    def skills(self, flag="auto", added_tokens=()):
        return asyncio.run(probe_template(self, ChatProfile(self.encoder.template_text, added_tokens, {}), flag))


@pytest.mark.parametrize(
    ("template", "flag", "syntax", "native"),
    [
        (templates.QWEN, "auto", call_families.HERMES, True),
        (templates.LLAMA3, "auto", call_families.LLAMA3, True),
        (templates.MISTRAL, "auto", call_families.MISTRAL, True),
        (templates.MISTRAL.replace("[ARGS]", "[CALL_ID]{{ call.id }}[ARGS]"), "auto", call_families.MISTRAL, True),
        (templates.MISTRAL_LIST, "mistral", call_families.MISTRAL_LIST, True),
        (templates.MISTRAL_LIST.replace("CALLS][", "CALLS] ["), "auto", call_families.MISTRAL_SPACED_LIST, True),
        (templates.QWEN, "llama3_json", call_families.LLAMA3, True),
        (templates.XML_CALLS, "auto", call_families.HERMES, False),
        (templates.GEMMA, "auto", call_families.HERMES, False),
        (templates.GEMMA, "llama3", call_families.LLAMA3, False),
    ],
    ids=lambda value: "" if isinstance(value, str) and len(value) > 20 else None,
)
def test_the_syntax_comes_from_the_template_unless_the_flag_says_otherwise(tokenizer, template, flag, syntax, native):
    skills = Renderer(tokenizer, template).skills(flag)
    assert (skills.syntax, skills.lists_tools, skills.replays_calls) == (syntax, native, native)


def test_mistrals_generation_is_told_by_its_tokens_where_the_template_is_silent(tokenizer):
    renderer = Renderer(tokenizer, templates.GEMMA)
    assert renderer.skills("mistral").syntax == call_families.MISTRAL_LIST
    assert renderer.skills("mistral", added_tokens=("[ARGS]",)).syntax == call_families.MISTRAL


def test_every_value_of_the_flag_is_known():
    fields = ServerConfig.__pydantic_fields__
    assert set(get_args(fields["tool_call_parser"].annotation)) == set(call_families.BY_FLAG)


CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("flag", "said", "label"), [("hermes", f"\n{CALL}\n{CALL}", ""), ("auto", "", 'add({"a": 1}) returned:\n')]
)
def test_a_template_with_only_two_alternating_speakers_gets_a_whole_round_trip(tokenizer, flag, said, label):
    """Only a model that is known to make calls is shown its past ones in its own turn."""
    calls = [{"id": name, "function": {"name": "add", "arguments": '{"a": 1}'}} for name in "pq"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "At once.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "p", "content": "first"},
        {"role": "tool", "tool_call_id": "q", "content": [{"type": "text", "text": "second"}]},
        {"role": "user", "content": "So?"},
    ]
    renderer, request = Renderer(tokenizer, templates.GEMMA), ChatRequest(messages=messages, tools=[ADD])
    skills = renderer.skills(flag)
    turns = fit_conversation(request.messages, tool_use(request, skills.syntax), skills)
    prompt = asyncio.run(renderer.render_chat([turn.message for turn in turns], ChatOptions()))
    opening, rest = prompt.split("<assistant>", 1)
    assert opening.startswith("<user>Be brief.\n") and opening.endswith("\nAdd.") and '"name": "add"' in opening
    assert rest == (
        f"At once.{said}<user><tool_response>\n{label}first\n</tool_response>\n"
        f"<tool_response>\n{label}second\n</tool_response>\nSo?<assistant>"
    )


@pytest.mark.parametrize(
    ("flag", "choice", "in_json", "ending"),
    [
        ("auto", "auto", False, "Now answer in plain words, unless you need another function."),
        ("auto", "auto", True, "as JSON: {...}"),
        ("auto", "required", False, "Now call the next function."),
        ("auto", "none", False, "</tool_response>"),
        ("hermes", "auto", False, "</tool_response>"),
    ],
)
def test_a_model_that_never_learnt_to_call_is_told_what_follows_a_result(tokenizer, flag, choice, in_json, ending):
    """Nor is it told of the result's markers beforehand, or it writes its call between them."""
    messages = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": [{"id": "p", "function": {"name": "add", "arguments": '{"a": 1}'}}]},
        {"role": "tool", "tool_call_id": "p", "content": "1"},
    ]
    renderer = Renderer(tokenizer, templates.GEMMA)
    request, skills = ChatRequest(messages=messages, tools=[ADD], tool_choice=choice), renderer.skills(flag)
    turns = fit_conversation(request.messages, tool_use(request, skills.syntax), skills, in_json=in_json)
    prompt = asyncio.run(renderer.render_chat([turn.message for turn in turns], ChatOptions()))
    assert prompt.endswith(f"{ending}<assistant>")
    assert prompt.count("<tool_response>") == 1 + skills.trained_to_call
