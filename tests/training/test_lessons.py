"""What is taught, and what is left out."""

import random

import numpy as np
import pytest

from structgen.client.extract.schemas import Schema
from structgen.training.answers import plain
from structgen.training.course import Course
from structgen.training.labels import checked, held_out
from structgen.training.passages import Passage, in_chunks
from structgen.training.variants import Variants
from structgen.tuning import Label

QUOTE = {"type": ["string", "null"], "x-verbatim": "words"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


BILL = record(shop=QUOTE, day={"type": "string", "format": "date"}, paid={"enum": ["card", "cash"]})
TEXT = "Mill Bakery, 25/12/2018, paid by card."
RIGHT = {"shop": "Mill Bakery", "day": "2018-12-25", "paid": "card"}


def passage(text, answer):
    return Passage(text, answer, text)


def taught(lesson, tokenizer):
    return tokenizer.decode([lesson.tokens[place] for place in lesson.choices])


def test_the_loss_is_only_at_choices_and_over_the_mask(teacher_of, tokenizer):
    lesson = teacher_of(BILL).lesson(passage(TEXT, RIGHT))
    allowed = [np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")) for mask in lesson.masks]
    assert all(lesson.tokens[place] in ids and len(ids) > 1 for place, ids in zip(lesson.choices, allowed, strict=True))
    assert all("card".startswith(text) or "cash".startswith(text) for text in map(tokenizer.decode, allowed[-1]))
    assert "Mill" in taught(lesson, tokenizer)
    assert not any(key in taught(lesson, tokenizer) for key in RIGHT)


def test_a_converted_label_is_taught_as_the_text_spells_it(teacher_of, tokenizer):
    lesson = teacher_of(BILL).lesson(passage(TEXT, RIGHT))
    assert '"day": "25/12/2018"' in tokenizer.decode(lesson.tokens)


@pytest.mark.parametrize(
    ("label", "message", "untaught"),
    [
        (RIGHT | {"shop": "Old Bakery"}, '/shop is left out: "Old Bakery" must be a quote', "Mill"),
        (RIGHT | {"shop": 7}, "/shop is left out: 7 is not of type", "Mill"),
        ({"day": "2018-12-25", "paid": "card"}, "/shop is left out: the label lacks it", "null"),
        (RIGHT | {"day": "yesterday"}, '/day is left out: "yesterday"', "25"),
        ({"tip": 1} | RIGHT, "/tip is left out: the schema has no such field", "tip"),
    ],
)
def test_a_faulty_value_is_reported_and_the_rest_is_taught(teacher_of, tokenizer, label, message, untaught):
    teacher, told = teacher_of(BILL), []
    lesson = teacher.lesson(checked(Label("line 3", TEXT, label), Schema(BILL), teacher, told.append))
    assert len(told) == 1
    assert told[0].startswith(f"line 3: {message}")
    assert taught(lesson, tokenizer).endswith("card")
    assert untaught not in taught(lesson, tokenizer)


@pytest.mark.parametrize(("text", "label"), [(" ", RIGHT), (TEXT, "card"), (TEXT, None), (7, RIGHT)])
def test_a_row_with_nothing_to_teach_is_left_out(teacher_of, text, label):
    told = []
    assert checked(Label("line 3", text, label), Schema(BILL), teacher_of(BILL), told.append) is None
    assert told[0].startswith("line 3: ")


def test_a_bad_item_leaves_the_later_ones_taught(teacher_of, tokenizer):
    schema = record(tools={"type": "array", "items": {"enum": ["saw", "axe", "file"]}, "uniqueItems": True})
    teacher, told = teacher_of(schema), []
    label = Label("line 1", "A saw, a drill, a file.", {"tools": ["saw", "drill", "file"]})
    lesson = teacher.lesson(checked(label, Schema(schema), teacher, told.append))
    assert [message.split(" is ")[0] for message in told] == ["line 1: /tools/1"]
    assert "file" in taught(lesson, tokenizer)
    assert "axe" not in taught(lesson, tokenizer)


def test_each_chunk_is_taught_the_values_that_it_holds(teacher_of):
    schema = record(shop=QUOTE, goods={"type": "array", "items": QUOTE}, is_paid={"type": "boolean"})
    teacher, filler = teacher_of(schema), "Nothing else is said here. " * 4
    text = f"Mill Bakery sold bread. {filler}\n\n{filler}Later came cake."
    whole = passage(text, {"shop": "Mill Bakery", "goods": ["bread", "cake"], "is_paid": True})
    first, last = in_chunks(whole, teacher.chunks(text, 42), teacher.spelling)
    assert plain(first.answer) == {"shop": "Mill Bakery", "goods": ["bread"], "is_paid": True}
    assert plain(last.answer) == {"shop": None, "goods": ["cake"], "is_paid": True}


def test_a_variant_swaps_a_value_in_the_text_and_the_record_alike(teacher_of):
    spelling = teacher_of(record(shop=QUOTE)).spelling
    passages = [passage(f"Sold by {shop} today.", {"shop": shop}) for shop in ("Mill Bakery", "Corner Books")]
    variants = [Variants(passages, spelling).of(passages[0], random.Random(seed)) for seed in range(8)]
    assert {(one.text, one.answer["shop"]) for one in variants} == {(p.text, p.answer["shop"]) for p in passages}


def test_a_course_follows_from_its_seed_and_has_each_passage_once_an_epoch(teacher_of, tokenizer):
    teacher = teacher_of(record(is_even={"type": "boolean"}))
    passages = [passage(f"Number {n}.", {"is_even": n % 2 == 0}) for n in range(9)]

    def order(seed):
        course = Course(passages, teacher, 2, seed)
        return [tokenizer.decode(lesson.tokens) for step in range(len(course)) for lesson in course.lessons(step)]

    first = order(1)
    assert first == order(1) != order(2)
    assert sorted(first[:9]) == sorted(first[9:]) == sorted(set(first))


def test_no_lesson_is_longer_than_the_context(teacher_of):
    teacher = teacher_of(record(gist={"type": "string"}))
    passages = [passage("A tale.", {"gist": "word " * count}) for count in (3, 90)]
    course = Course(passages, teacher, 2, 0, context=60)
    lessons = [lesson for step in range(len(course)) for lesson in course.lessons(step)]
    assert (course.cut_short, max(len(lesson.tokens) for lesson in lessons)) == (1, 60)
    assert all(len(one.masks) == len(one.choices) and one.choices[-1] == len(one.tokens) - 1 for one in lessons)


@pytest.mark.parametrize(
    ("rows", "share", "wanted"), [(0, 0.1, 0), (1, 0.1, 0), (2, 0.1, 1), (25, 0.1, 5), (200, 0.1, 20), (9, 0, 0)]
)
def test_how_many_rows_are_held_out(rows, share, wanted):
    assert len(held_out([str(n) for n in range(rows)] * 2, share, seed=0)) == wanted
