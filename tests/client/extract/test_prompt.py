"""What the model is told."""

from typing import Literal

import pytest
from pydantic import BaseModel, Field

from structgen.client.extract.field_list import outline
from structgen.client.extract.schemas import Schema
from tests.client.fake_server import FakeServer, reply


class Part(BaseModel):
    code: str = Field(description="Its catalogue code")
    parts: list["Part"]


class Order(BaseModel):
    """An order from a shop."""

    status: Literal["open", "paid"] | None = Field(description="Whether it was paid")
    total: float = Field(ge=0)
    gift: bool
    parts: list[Part]


def test_the_outline_names_each_field_once_with_its_description():
    assert outline(Schema(Order)).splitlines() == [
        "An order from a shop.",
        "Fields:",
        '- status: "open" | "paid" | null (Whether it was paid)',
        "- total: number as the text writes it (minimum: 0)",
        "- gift: true | false",
        "- parts: list of object",
        "  - code: string (Its catalogue code)",
        "  - parts: list of object",
        "    - (the same fields as parts)",
    ]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "description": "NEEDLE"},
        {"type": "array", "items": {"type": "string", "description": "NEEDLE"}},
        {"additionalProperties": {"description": "NEEDLE"}},
        {"properties": {"a": {"oneOf": [{"const": 1, "description": "NEEDLE"}, {"$ref": "#/properties/a"}]}}},
        {"properties": {"default": {"patternProperties": {"^x": {"description": "NEEDLE"}}}}},
        {"if": True, "then": {"properties": {"description": {"description": "NEEDLE"}}}},
    ],
)
def test_every_description_reaches_the_prompt(schema):
    assert "NEEDLE" in outline(Schema(schema))


ORDER = {"status": None, "total": 1, "gift": True, "parts": []}


def test_all_but_the_document_is_a_shared_prefix(connect):
    example = {"parts": [{"parts": [], "code": "é"}], "gift": True, "total": 1, "status": None}
    server, options = FakeServer(lambda body: reply(ORDER)), {"examples": [("An example.", example)]}
    for text in ("The document.", "Another."):
        connect(server).extract(text, Order, instructions="Prices are in euros.", **options)
    (*shared, last), other = (body["messages"] for body in server.bodies)
    assert shared == other[:-1]
    assert "Prices are in euros." in shared[0]["content"]
    assert [message["content"] for message in [*shared[1:], last]] == [
        '{"status": null, "total": 1, "gift": true, "parts": [{"code": "é", "parts": []}]}',
        "Text: The document.",
    ]


def test_a_schema_without_null_is_not_told_of_it(connect):
    server = FakeServer(lambda body: reply({"code": "a", "parts": []}))
    connect(server).extract("a", Part)
    assert "null" not in str(server.bodies[0]["messages"])


@pytest.mark.parametrize(
    ("guesses", "context", "is_shown"), [(True, 8192, True), (True, 1024, False), (False, 8192, False)]
)
def test_only_a_model_that_guesses_is_shown_the_task_and_never_an_empty_record(connect, guesses, context, is_shown):
    server = FakeServer(lambda body: reply(ORDER), guesses=guesses, context=context)
    connect(server).extract("One gift.", Order)
    *before, question = server.bodies[0]["messages"]
    assert bool(before) == is_shown
    assert "- gift: true | false" in question["content"]
    assert "gift" not in str(before)
