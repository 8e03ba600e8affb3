"""However a text is cut into tokens, the same thinking, content and calls are read from it."""

import itertools
import json
import random

import pytest

from structgen.engine.thinking.markers import ANALYSIS_CHANNEL, Thinking
from structgen.engine.thinking.reader import ThinkingReader
from structgen.server.openai import argument_ends
from structgen.server.openai.call_families import BY_FLAG, HARMONY, LLAMA3
from structgen.server.openai.call_reader import CallReader
from structgen_grammars.schema.styles.reading import likeliest_reading
from structgen_grammars.schema.styles.table import STYLES

AWKWARD = ["\\", '"', "{", "}", "]", " ", "\n", "</tool_call>", "<tool_call>", "[TOOL_CALLS]", '{"name": "f", ', "é"]
AWKWARD += ["'", ")", "</function>\n</tool_call>", "<parameter=k>", "<tool_call|>", "]<|tool_call_end|>", "<|"]
IN_TEXT = [syntax for syntax in BY_FLAG["auto"] if not syntax.channels]


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 3, len(text)])))
    return [text[start:end] for start, end in itertools.pairwise([0, *ends, len(text)])]


def read_calls(syntax, parts, beside="text"):
    reader = CallReader(syntax, ["f", "f2"], beside)
    content, calls = "", []
    for kind, text, _ in [piece for part in parts for piece in reader.push(part)] + reader.flush():
        if kind == "content":
            content += text
        elif kind == "call":
            calls.append((text, ""))
        elif kind == "styled":
            value, _ = likeliest_reading(text, STYLES[syntax.style])
            calls[-1] = (calls[-1][0], json.dumps(value, ensure_ascii=False))
        else:
            calls[-1] = (calls[-1][0], calls[-1][1] + text)
    return content, calls


@pytest.mark.parametrize("syntax", IN_TEXT, ids=lambda syntax: syntax.name)
def test_calls_read_back_as_they_were_spelt(syntax):
    rng = random.Random(0)
    for _ in range(60):
        values = ({"k": "x" + "".join(rng.choices(AWKWARD, k=4)), "n": [{}]} for _ in range(rng.randint(1, 3)))
        calls = [(rng.choice(["f", "f2"]), json.dumps(value, ensure_ascii=False)) for value in values]
        said = rng.choice(["", "So <tool [TOOL {", " a\n\nb"])
        spelt = syntax.spell((name, json.loads(value)) for name, value in calls)
        text = said + rng.choice(["", " \n"]) + rng.choice(["", syntax.lead]) + spelt
        assert read_calls(syntax, cut(text, rng)) == (said, calls)

        content, partial = read_calls(syntax, cut(text[: rng.randrange(len(text))], rng))
        assert partial[:-1] == calls[: max(len(partial) - 1, 0)] and syntax.trigger not in content
        assert not partial or calls[len(partial) - 1][1].startswith(partial[-1][1])


@pytest.mark.parametrize("syntax", IN_TEXT, ids=lambda syntax: syntax.name)
def test_text_that_only_resembles_a_call_is_kept_whole(syntax):
    rng = random.Random(0)
    for text in ["", " ", f"a {syntax.trigger[:-1]}", f"{syntax.trigger[:-1]}! \n"]:
        assert read_calls(syntax, cut(text, rng)) == (text, [])
    for answer in ['{"name": "f"}', '{"name": "f', json.dumps([syntax.spell([("f", {})])])]:
        assert read_calls(syntax, cut(answer, rng), "answer") == (answer, [])


@pytest.mark.parametrize("syntax", IN_TEXT, ids=lambda syntax: syntax.name)
def test_the_markup_before_content_is_kept_with_it(syntax):
    text = f"a{syntax.spell([('f', {'k': 'b'})])}b"
    pieces = CallReader(syntax, ["f"], "text").push(text)
    assert "".join(piece.skipped + piece.text for piece in pieces if piece.kind == "content") == text


def test_text_that_no_trigger_has_bound_is_never_a_call():
    unchecked = '{\n"name": "f", "parameters": {"k": 1}}'
    assert read_calls(LLAMA3, [LLAMA3.spell([("f", {})]), "; ", unchecked]) == (f"; {unchecked}", [("f", "{}")])
    unchecked = HARMONY.spell([("f", {"k": 1})])
    assert read_calls(HARMONY, [HARMONY.channels.answer, unchecked]) == (unchecked, [])


@pytest.mark.parametrize(
    ("text", "begun", "exact", "expected"),
    [
        ("\n a \n b\n</think>\n\n c </think> ", True, False, ("a \n b", "c </think> ")),
        ("\n<think>a</think>b", True, False, ("a", "b")),
        ("a </thin", True, False, ("a </thin", "")),
        ("<thi", True, False, ("<thi", "")),
        ("<think></think>", False, False, ("", "")),
        (" <thin> a", False, False, ("", " <thin> a")),
        ("<thi", False, False, ("", "<thi")),
        ("a</think>\n\n\n b", True, True, ("a", "\n b")),
        ("a</think>\n", True, True, ("a", "\n")),
        (" <think>a", False, True, ("", " <think>a")),
    ],
)
def test_thinking_is_parted_from_the_answer(text, begun, exact, expected):
    rng = random.Random(0)
    for _ in range(30):
        reader = ThinkingReader(Thinking("<think>", "</think>", begun), exact_answer=exact)
        pairs = [*map(reader.push, cut(text, rng)), reader.flush()]
        assert tuple(map("".join, zip(*pairs, strict=True))) == expected


@pytest.mark.parametrize("end", ["<|end|>", "<|end|><|start|>", "<|end|><|start|>assistant<|channel|>final"])
def test_a_marker_that_the_limit_cuts_is_neither_thought_nor_answer(end):
    reader = ThinkingReader(ANALYSIS_CHANNEL, exact_answer=False)
    assert [reader.push(f"{ANALYSIS_CHANNEL.opener}Hm{end}"), reader.flush()] == [("Hm", ""), ("", "")]


def test_many_calls_in_one_reply_are_lexed_in_linear_time(monkeypatch):
    lexed, syntax, calls = [], BY_FLAG["auto"][0], [("f", "{}")] * 500
    monkeypatch.setattr(argument_ends, "one_byte_each", lambda text: lexed.append(len(text)) or text.encode())
    assert read_calls(syntax, [syntax.spell(calls)]) == ("", calls)
    assert sum(lexed) < 4 * len(syntax.spell(calls))


def test_a_long_run_of_whitespace_is_kept_or_dropped_as_a_short_one_is():
    syntax, run = BY_FLAG["auto"][0], [" "] * 600
    assert read_calls(syntax, ["a", *run, "b", *run]) == ("".join(["a", *run, "b", *run]), [])
    assert read_calls(syntax, ["a", *run, syntax.spell([("f", "{}")])]) == ("a", [("f", "{}")])
    reader = ThinkingReader(Thinking("<think>", "</think>", begun=True), exact_answer=False)
    thoughts, answers = zip(*map(reader.push, ["a", *run, "b", *run, "</think>", "c"]), strict=True)
    assert ("".join(thoughts), "".join(answers)) == ("".join(["a", *run, "b"]), "c")
