"""The legacy completions route."""

import pytest

from tests.server.openai.puppet import CITY


def test_sixteen_tokens_unless_a_limit_or_a_constraint_is_given(smol):
    def length(**fields):
        return smol.complete(prompt="a", **smol.saying(*"x" * 30, **fields)).usage.completion_tokens

    assert (length(), length(max_tokens=5), length(regex="x+")) == (16, 5, 31)


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_batch_is_numbered_prompt_by_prompt_streamed_or_not(smol, tokenizer, as_ids):
    prompts = ["One", "Two and three"]
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    arguments = {"prompt": ids if as_ids else prompts, "n": 2, "best_of": 2, "echo": True, **smol.saying(" so be it")}
    expected = [f"{prompt} so be it" for prompt in prompts for _ in range(2)]
    reply = smol.complete(**arguments)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.object, reply.usage.prompt_tokens) == ("text_completion", sum(map(len, ids)))

    *chunks, last = smol.complete(**arguments, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(choice.text for choice in choices if choice.index == i) for i in range(4)] == expected
    assert sorted(choice.index for choice in choices if choice.finish_reason == "stop") == [0, 1, 2, 3]
    assert last.usage.total_tokens == reply.usage.total_tokens


def test_echoed_logprobs_cover_prompt_and_output_and_point_into_the_text(smol):
    arguments = {"prompt": "A 🦊 ran", "echo": True, "logprobs": 2, "max_tokens": 2, **smol.saying(" far away")}
    [choice] = smol.complete(**arguments).choices
    logprobs = choice.logprobs
    assert choice.text == "A 🦊 ran far away"
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert all(len(top) == 2 for top in logprobs.top_logprobs[1:])
    whole = [(token, at) for token, at in zip(logprobs.tokens, logprobs.text_offset, strict=True) if "\\x" not in token]
    assert whole == [("A", 0), (" ran", 3), (" far", 7), (" away", 11)]

    chunks = [chunk.choices[0].logprobs for chunk in smol.complete(**arguments, stream=True)]
    assert [offset for chunk in chunks for offset in chunk.text_offset] == logprobs.text_offset
    assert [token for chunk in chunks for token in chunk.tokens] == logprobs.tokens


def test_a_prompt_can_be_scored_without_any_output(smol):
    reply = smol.complete(model="m", prompt=[10, 200, 3000], echo=True, logprobs=0, max_tokens=0)
    native = smol.server.generate(
        input_ids=[10, 200, 3000], sampling_params={"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
    )
    expected = [triple[0] for triple in native["meta_info"]["input_token_logprobs"]]
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected)
    assert reply.usage.completion_tokens == 0


def test_without_echo_the_logprobs_are_the_outputs(smol):
    [choice] = smol.complete(prompt="a", logprobs=1, max_tokens=2, **smol.saying("Hi there")).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["Hi", " there"], [0, 2])


def test_a_schema_binds(smol):
    [choice] = smol.complete(prompt="a", **smol.saying("No", json_schema=CITY)).choices
    assert choice.text in ('{"city": "Oslo"}', '{"city": "Rome"}') and choice.valid
