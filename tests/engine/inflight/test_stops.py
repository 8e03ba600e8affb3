import itertools
import random
import re

import pytest

from structgen.engine.errors import RequestError
from structgen.engine.inflight.stops import patterns
from structgen.engine.inflight.stops.buffer import StopMatch, StopSet, StopSets
from structgen.engine.inflight.stops.nfa import StopPatternError


def stream(tokens, strings=(), regexes=(), keep_match=False):
    buffer = StopSet(strings, regexes).buffer(keep_match)
    return [buffer.push(token) for token in tokens], buffer


@pytest.mark.parametrize("kind", ["strings", "regexes"])
class TestBothKinds:
    def test_a_stop_across_tokens_is_never_sent(self, kind):
        sent, buffer = stream(["ok<", "EN", "D>more", "later"], **{kind: ["<END>"]})
        assert sent == ["ok", "", "", ""]
        assert buffer.match == StopMatch("<END>", "<END>")
        assert buffer.flush() == ""

    def test_held_text_is_delivered_when_the_output_ends(self, kind):
        sent, buffer = stream(["ok<", "EN"], **{kind: ["<END>"]})
        assert (sent, buffer.flush(), buffer.match) == (["ok", ""], "<EN", None)

    @pytest.mark.parametrize("stops", [["cd", "b"], ["b", "cd"], ["abcd", "b"]])
    def test_the_match_that_ends_first_wins(self, kind, stops):
        sent, buffer = stream(["abcd"], **{kind: stops})
        assert (sent, buffer.match.matched) == (["a"], "b")

    def test_a_kept_match_ends_the_text(self, kind):
        sent, buffer = stream(["ok<", "EN", "D>more"], keep_match=True, **{kind: ["<END>"]})
        assert "".join(sent) + buffer.flush() == "ok<END>"


def test_dollar_is_judged_after_each_token():
    assert stream(["ab", "c"], regexes=["a$"])[1].match is None
    assert stream(["b", "a", "c"], regexes=["a$"])[1].match == StopMatch("a$", "a")
    assert stream(["xa\n"], regexes=["a$"])[0] == ["x"]


def test_classes_and_case_are_pythons():
    assert stream(["x ", "\u212a٣", "é"], regexes=[r"(?i)k\d\w"])[1].match.text == "\u212a٣é"
    assert stream(["٣"], regexes=[r"(?a)\d"])[1].match is None


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("([a-z", "not valid"),
        ("a{99999999999999999999}", "not valid"),
        (r"\p{L}", "not valid"),
        ("a(?=b)", "look-around"),
        ("(?<!a)b", "look-around"),
        (r"(a)\1", "backreference"),
        ("a++b", "possessive"),
        ("a*", "empty string"),
        (r"\b", "empty string"),
        ("", "empty string"),
        ("é" * 129, "256 bytes"),
        ("((a{1000}){1000}){1000}", "limit of 1024"),
        ("(){4000000000}a", "limit of 1024"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, cause):
    with pytest.raises(StopPatternError, match=cause) as caught:
        StopSet([], [pattern])
    assert caught.value.param == "stop_regex"


@pytest.mark.parametrize("strings", [[""], ["a"] * 33])
def test_bad_strings_are_refused(strings):
    with pytest.raises(StopPatternError) as caught:
        StopSet(strings, [])
    assert caught.value.param == "stop"


def test_the_most_plain_text_that_the_limits_allow_is_accepted():
    stops = [f"{index:02}" * 128 for index in range(32)]
    assert stream([stops[7]], regexes=stops)[1].match.matched == stops[7]


@pytest.mark.parametrize("pattern", [r"\n" * 128, "(?i)" + r"A\n" * 64], ids=["escapes", "either case"])
def test_plain_text_does_not_count_as_states_however_it_is_spelt(pattern):
    assert stream(["a\n" * 64 + "\n" * 127], regexes=[pattern] * 32)[1].match.matched == pattern


def test_a_pattern_that_makes_re_backtrack_takes_a_constant_number_of_steps(monkeypatch):
    computed = []
    compute = patterns.PatternSet._compute
    monkeypatch.setattr(patterns.PatternSet, "_compute", lambda *args: computed.append(1) or compute(*args))
    sent, buffer = stream(["a", *["xx"] * 5000, "y"], regexes=["(x+x+)+y"])
    assert "".join(sent) == "a"
    assert buffer.match.text == "x" * 10000 + "y"
    assert len(computed) < 20


def test_remembered_steps_stay_bounded():
    stops, rng = StopSet([], ["a[ab]{40}c"]), random.Random(0)
    buffer, text = stops.buffer(), "".join(rng.choices("ab", k=3000)) + "a" + "b" * 40 + "c"
    assert "".join(map(buffer.push, text)) == text[:-42]
    assert len(stops._pattern_set._states) < 1000


def test_patterns_that_keep_hundreds_of_states_alive_fail_their_request_once():
    buffer = StopSets(128).get((), (r".{400}\x00",)).buffer()
    with pytest.raises(RequestError, match=r"stop_regex: .* --max-stop-work"):
        for code in range(0x4E00, 0x5200):
            buffer.push(chr(code))
    buffer.push("closing")


def test_a_larger_budget_admits_a_long_repeat():
    buffer = StopSets(2048).get((), (".{500}",)).buffer()
    for code in range(0x4E00, 0x4E00 + 500):
        buffer.push(chr(code))
    assert buffer.match is not None


def test_a_batch_builds_equal_stops_once_and_only_so_many_others(monkeypatch):
    monkeypatch.setattr(patterns, "_MOST_REQUEST_STATES", 1000)
    sets = StopSets(128)
    assert len({sets.get((), ("a{90}",)) for _ in range(50)}) == 1
    with pytest.raises(StopPatternError, match="over 1000 states in all"):
        for count in range(50, 90):
            sets.get((), (f"a{{{count}}}",))


ALPHABET = "ab \né"
ATOMS = ["a", "b", " ", r"\n", "é", ".", "[ab]", "[^a]", r"\w", r"\s", r"\W", "(?i:A)", r"(?a:\w)", r"[^\s\S]"]
ANCHORS = ["^", "$", r"\b", r"\B", r"\A", r"\Z", "(?m:^)", "(?m:$)", r"(?a:\b)"]


def random_pattern(rng, size):
    if size == 1:
        return rng.choice(ATOMS if rng.random() < 0.75 else ANCHORS)
    cut = rng.randrange(1, size)
    left, right = random_pattern(rng, cut), random_pattern(rng, size - cut)
    repeat = rng.choice(["*", "+", "?", "+?", "{0,2}"])
    return rng.choice([left + right] * 3 + [f"(?:{left}|{right})", f"(?:{left}){repeat}{right}"])


def spans(pattern, text):
    """Every (end, start) at which `re` can match, with the whole text in view."""
    for end in range(len(text) + 1):
        pinned = re.compile(rf"(?:{pattern})(?=[\s\S]{{{len(text) - end}}}\Z)")
        yield from ((end, start) for start in range(end) if pinned.match(text, start))


def could_match_from(pattern, text, start):
    """Whether some further text gives a match from `start`. The patterns are short enough for three characters."""
    compiled = re.compile(pattern)
    endings = ("".join(chars) for size in (1, 2, 3) for chars in itertools.product(ALPHABET + "A", repeat=size))
    return any(compiled.match(text + ending, start) for ending in endings)


@pytest.mark.parametrize("seed", range(4))
def test_streams_agree_with_brute_force(seed):
    rng = random.Random(seed)
    num_matches = 0
    for _ in range(200):
        strings = ["".join(rng.choices(ALPHABET, k=rng.randint(2, 4))) for _ in range(rng.randint(0, 2))]
        regexes = [random_pattern(rng, rng.randint(2, 4)) for _ in range(rng.randint(1, 2))]
        try:
            stops = StopSet(strings, regexes)
        except StopPatternError as error:
            assert "empty string" in str(error)
            continue
        oracle = [*map(re.escape, strings), *regexes]
        trimming, keeping = stops.buffer(), stops.buffer(keep_match=True)
        text = sent = kept = ""
        for _ in range(4):
            token = "".join(rng.choices(ALPHABET, k=rng.randint(1, 3)))
            text, sent, kept = text + token, sent + trimming.push(token), kept + keeping.push(token)
            found = [(*span, index) for index, pattern in enumerate(oracle) for span in spans(pattern, text)]
            if found:
                end, start, index = min(found)
                assert trimming.match == keeping.match == StopMatch([*strings, *regexes][index], text[start:end])
                assert (sent, kept) == (text[:start], text[:end]), (oracle, text)
                num_matches += 1
                break
            open_starts = (i for i in range(len(text)) if any(could_match_from(p, text, i) for p in oracle))
            assert (trimming.match, kept) == (None, text)
            assert sent == text[: next(open_starts, len(text))], (oracle, text)
    assert num_matches > 40
