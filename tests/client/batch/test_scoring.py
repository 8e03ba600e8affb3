"""Scoring records against labels."""

import pytest
from scipy.stats import binomtest

from structgen.client.batch.comparing import Comparison
from structgen.client.batch.records import Record
from structgen.client.batch.scoring import Scores, Share, ValueCounts
from structgen.client.extract.schemas import Schema


def scored(*pairs, schema=None, **options):
    scores = Scores(Schema(schema or {}), **options)
    for value, label in pairs:
        scores.add(value if isinstance(value, Record) else Record(1, value), label)
    return scores


def test_values_are_compared_as_json():
    record, label = Record(1, {"a": 1, "b": 1.0, "c": [1, 2], "x": 0}), {"a": True, "b": 1, "c": [1], "d": None}
    marks = [(mark.field, mark.is_right) for mark in Comparison(Schema({})).marks(record, label)]
    assert marks == [("/a", False), ("/b", True), ("/c/*", True), ("/c/*", False), ("/d", True), ("/x", None)]


def test_precision_and_recall_are_over_the_values_that_are_not_null():
    pairs = [("x", "x"), ("x", "y"), ("x", None), ("y", None), (None, "x"), (None, None), (False, False), (0, 0)]
    scores = scored(*(({"a": value, "unlabelled": 1}, {"a": label}) for value, label in pairs))
    assert scores.fields == {"/a": ValueCounts(right=3, found=6, expected=5)}
    counts = scores.overall
    assert (counts.precision.value, counts.recall.value, counts.f1.value) == (3 / 6, 3 / 5, 6 / 11)


@pytest.mark.parametrize(
    ("value", "label", "counts"),
    [
        ([{"a": 1, "b": 2}], [], {"/*/a": (0, 1, 0), "/*/b": (0, 1, 0)}),
        ([{"a": 1}, {"a": 2, "b": None}], [{"a": 1}], {"/*/a": (1, 2, 1)}),
        ({"a": None}, {"a": {"b": [1, 2]}}, {"/a/b/*": (0, 0, 2)}),
        ({"a": "text"}, {"a": {"b": None}}, {"/a": (0, 1, 0)}),
        (Record(1, {"a": 1}, error="a chunk failed"), {"a": 1}, {"/a": (0, 0, 1)}),
    ],
)
def test_each_nested_value_counts_once(value, label, counts):
    assert scored((value, label)).fields == {field: ValueCounts(*three) for field, three in counts.items()}


@pytest.mark.parametrize(("part", "whole"), [(0, 7), (3, 10), (199, 200), (50, 50)])
def test_the_interval_is_wilson_s(part, whole):
    assert Share(part, whole).interval == pytest.approx(tuple(binomtest(part, whole).proportion_ci(method="wilson")))


@pytest.mark.parametrize(
    ("options", "right"),
    [
        ({}, 0),
        ({"ignore_case": True}, 1),
        ({"ignore_order": True}, 3),
        ({"ignore_case": True, "ignore_order": True}, 5),
    ],
)
def test_case_and_order_can_be_ignored(options, right):
    value = {"street": "STRASSE", "items": [{"n": 1, "tags": ["a", "B"]}, {"n": 2, "tags": ["c", "c"]}]}
    label = {"street": "Straße", "items": [{"n": 2, "tags": ["d"]}, {"n": 1, "tags": ["b", "a"]}, {"n": 3}]}
    assert scored((value, label), **options).overall == ValueCounts(right, found=7, expected=7)


def test_a_reordered_decimal_is_still_a_number():
    schema = {"items": {"type": ["number", "string"]}}
    assert scored((["1.50", "2.0"], [2, 1.5]), schema=schema, ignore_order=True).overall.f1.value == 1
