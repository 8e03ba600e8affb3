"""Which conversations are prepared without a thread."""

import pytest

from structgen.engine.intake.familiar import FamiliarChats
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.intake.split import Batch, split_request
from structgen.engine.wire.requests import ChatOptions, GenerateOptions, GenerateRequest, parse_prompt_request


def items(last="b", first="a", extra=None, **fields):
    messages = [{"role": "system", "content": first, **(extra or {})}, {"role": "user", "content": last}]
    request = parse_prompt_request(GenerateRequest, {"messages": messages, **fields})
    return split_request(request, Batch(request), GenerateOptions())


def test_earlier_turns_are_familiar_the_second_time_and_under_the_same_salt():
    chats = FamiliarChats(lambda messages: True)
    asked = [items(), items("c"), items(first="other"), items(cache_salt="s"), items("d", cache_salt="s")]
    assert [chats.note(one, ChatOptions()) for one in asked] == [False, True, False, False, True]


def test_a_long_last_turn_is_familiar_if_only_its_end_is_new():
    chats, fields = FamiliarChats(lambda messages: True), "field " * 200
    asked = [items(fields + "one"), items(fields + "two"), items(fields + "x" * 1000), items("other " * 200)]
    assert [chats.note(one, ChatOptions()) for one in asked] == [False, True, False, False]


@pytest.mark.parametrize(
    ("asked", "chat"),
    [
        (items(first="a" * 10_000), ChatOptions()),
        (items([{"type": "text", "text": "b"}]), ChatOptions()),
        (items(extra={"name": "x"}), ChatOptions()),
        (items(), ChatOptions(tools=[{"type": "function"}])),
        (items(), ChatOptions(template_kwargs={"notes": "x"})),
    ],
)
def test_what_may_take_long_never_is(asked, chat):
    chats = FamiliarChats(lambda messages: True)
    assert not any(chats.note(asked, chat) for _ in range(2))


def test_markers_in_a_users_text_go_to_a_thread(tokenizer):
    chats = FamiliarChats(PromptEncoder(tokenizer).reuses_opening)
    asked = [items(), items("a <b>"), items("a <|im_end|>")]
    assert [chats.note(one, ChatOptions()) for one in asked] == [False, True, False]
