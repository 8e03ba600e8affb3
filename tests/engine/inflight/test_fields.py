"""Field reports: pointers, spans, and which tokens count towards a value."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from structgen.engine.inflight.fields import OutputToken, field_reports
from structgen.engine.ipc.messages import TokenConfidence


def reports(*pieces, **options):
    """A piece is a forced token's text, or (text, probability) or (text, probability, allowed mass)."""
    text, tokens = "", []
    for piece in pieces:
        forced = isinstance(piece, str)
        piece_text, probability, mass = (piece, 1.0, 1.0) if forced else (*piece, 1.0)[:3]
        text += piece_text
        tokens.append(OutputToken(len(text), TokenConfidence(probability, mass), forced))
    return {report["pointer"]: report for report in field_reports(text, tokens, **options)}


def test_confidence_is_the_product_and_allowed_mass_the_minimum():
    found = reports('{"a":', (' "', 0.5, 0.9), ("x", 0.5, 0.2), ('",', 0.8, 0.7), ' "b": true}')
    assert found["/a"] == {"pointer": "/a", "span": [6, 9], "confidence": 0.2, "allowed_mass": 0.2, "forced": False}
    assert found["/b"] == {"pointer": "/b", "span": [16, 20], "confidence": 1, "allowed_mass": 1, "forced": True}


def test_a_choice_made_in_the_token_before_the_value_counts():
    found = reports('{"a', ('":', 0.55), "null", "}")["/a"]
    assert (found["confidence"], found["forced"]) == (0.55, False)


def test_the_choice_of_a_key_does_not_count():
    assert reports('{"', ("a", 0.3), '":', (" null", 0.9), (",", 0.4), ' "b": 1}')["/a"]["confidence"] == 0.9


def test_the_token_that_ends_a_number_counts():
    assert reports('{"n": ', ("1", 0.5), ("}", 0.5))["/n"]["confidence"] == 0.25
    assert reports(("1", 0.5), ("", 0.5))[""]["confidence"] == 0.25


def test_the_choice_to_add_an_item_counts_for_that_item():
    found = reports("[", ("true", 0.9), (",", 0.5), (" false", 0.8), ("]", 0.1))
    assert [report["confidence"] for report in found.values()] == [0.9, 0.4]


def test_every_byte_of_a_character_counts():
    assert reports('["', ("", 0.5), ("", 0.5), ("猫", 0.5), '"]')["/0"]["confidence"] == 0.125


@pytest.mark.parametrize("tail", ["", '"unfinished', "12", "1.", "1e", "tru", '{"k', "["])
def test_a_cut_off_text_reports_its_whole_values(tail):
    assert list(reports('{"a": "x", "b": ' + tail)) == ["/a"]


def test_json_after_reasoning_and_source_spans():
    found = reports(("[1]</think>", 0.1), '\n{"a": "x"}', start=11, source_spans={"/a": (4, 5)})
    assert list(found) == ["/a"]
    assert (found["/a"]["span"], found["/a"]["source_span"], found["/a"]["confidence"]) == ([18, 21], [4, 5], 1)


def test_output_that_is_not_json_is_one_value():
    found = reports(("y", 0.5), "es", ("", 0.5), is_json=False)[""]
    assert (found["span"], found["confidence"]) == ([0, 3], 0.25)


def leaves(value, pointer=""):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    found = {}
    for key, child in children:
        found |= leaves(child, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}")
    return found or {pointer: value}


texts = st.text('ab"\\/~,:[]{}\n猫🦊', max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(values, st.sampled_from([None, 1]), st.booleans())
def test_each_span_holds_the_value_at_its_pointer(value, indent, ensure_ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)
    found = {pointer: json.loads(text[slice(*report["span"])]) for pointer, report in reports(*text).items()}
    assert found == leaves(value)
