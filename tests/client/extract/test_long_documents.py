"""Splitting what does not fit the context."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from structgen import ChunkError, InputError, TruncatedError
from structgen.client.extract.splitting import split
from tests.client.fake_server import SCHEMA, FakeServer, count_tokens, document_of, reply

CODES = {"properties": {"codes": {"type": "array", "items": {"type": "string", "x-verbatim": True}}}}
# Each code occurs many times, so only its place tells two apart.
DOCUMENT = "".join(f"第{n}段 🦊 mentions K{n % 3}X here. Then it ends.\n\n" for n in range(120))


def find_codes(body):
    matches = list(re.finditer(r"K\dX", body["source"]))
    spans = {f"/codes/{index}": match.span() for index, match in enumerate(matches)}
    return reply({"codes": [match[0] for match in matches]}, source_spans=spans)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_document_gives_each_value_once_with_offsets_into_the_whole(connect, stream):
    server = FakeServer(find_codes, context=400)
    result = connect(server).extract(DOCUMENT, CODES, stream=stream)
    result = list(result)[-1] if stream else result
    assert len(server.bodies) > 5
    assert all(text.startswith(("第", "Then")) and text.endswith("ends.") for text in server.documents)
    matches = list(re.finditer(r"K\dX", DOCUMENT))
    assert result.value == {"codes": [match[0] for match in matches]}
    assert [tuple(report["source_span"]) for report in result.fields] == [match.span() for match in matches]
    assert [result.text[slice(*report["span"])] for report in result.fields] == [f'"{m[0]}"' for m in matches]


def test_room_is_left_for_the_output(connect):
    server = FakeServer(find_codes, context=600)
    connect(server).extract(DOCUMENT, CODES, sampling_params={"max_new_tokens": 400})
    assert 150 < max(count_tokens(body["messages"]) for body in server.bodies) <= 200


def test_a_document_that_fits_is_split_only_on_request(connect):
    server = FakeServer(find_codes, context=3500)
    connect(server).extract(DOCUMENT, CODES)
    assert len(server.bodies) == 1
    connect(server).extract(DOCUMENT, CODES, chunk_tokens=1000)
    assert len(server.bodies) == 3


def test_a_prompt_that_fills_the_context_is_an_error(connect):
    with pytest.raises(InputError, match="no room for a document in the context of 20"):
        connect(FakeServer(context=20)).extract("a", SCHEMA)


def test_one_bad_chunk_is_visible_and_the_others_are_kept(connect):
    def answer(body):
        return reply('{"co', finish="length") if "第0段" in document_of(body) else find_codes(body)

    client = connect(FakeServer(answer, context=400))
    (result,) = client.extract_many([DOCUMENT], CODES)
    (((start, end), cause),) = result.error.failures.items()
    assert start == 0 and isinstance(cause, TruncatedError)
    assert 120 > len(result.value["codes"]) >= DOCUMENT[end:].count("K")
    with pytest.raises(ChunkError, match=r"1 of \d+ chunks failed") as caught:
        client.extract(DOCUMENT, CODES)
    assert caught.value.partial.value == result.value


def spans_of(text, limit):
    def count(piece):
        yield from ()
        return len(piece.encode())

    with pytest.raises(StopIteration) as end:
        next(split(text, limit, count))
    return end.value.value


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("ab .,\n。猫🦊", min_size=1, max_size=300).filter(str.strip), st.integers(4, 60))
def test_chunks_fit_and_leave_nothing_out(text, limit):
    spans = spans_of(text, limit)
    assert all(0 < len(text[start:end].encode()) <= limit for start, end in spans)
    assert all(text[n].isspace() or any(start <= n < end for start, end in spans) for n in range(len(text)))


@pytest.mark.parametrize("sentence", ["A short one here. ", "短い文です。", "x"])
def test_chunks_overlap_and_keep_sentences_whole(sentence):
    text = sentence * 1000
    spans = spans_of(text, 400)
    assert all(start % len(sentence) == 0 and text[:end].endswith(sentence.strip()) for start, end in spans)
    assert all(following[0] < span[1] for span, following in zip(spans, spans[1:], strict=False))  # noqa: RUF007


def test_no_chunk_begins_at_the_stop_of_an_initial():
    text = "It was sold to Dr. R. J. Seifert Enterprises for a fair price. " * 100
    assert all(text.startswith("It was", start) for limit in range(700, 760) for start, _ in spans_of(text, limit))
