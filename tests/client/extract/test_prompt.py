"""What the model is told."""

from typing import Literal

import pytest
from pydantic import BaseModel, Field

from structgen.client.extract.field_list import outline
from structgen.client.extract.prompt import NO_TEXT, Prompt
from structgen.client.extract.schemas import Schema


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
        "- total: number (minimum: 0)",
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


def test_all_but_the_document_is_a_shared_prefix():
    example = {"parts": [{"parts": [], "code": "é"}], "gift": True, "total": 1, "status": None}
    prompt = Prompt(Schema(Order), "Prices are in euros.", [("An example.", example)])
    *shared, last = prompt.messages("The document.")
    assert shared == prompt.messages("Another.")[:-1]
    assert "Prices are in euros." in shared[0]["content"]
    assert [message["content"] for message in [*shared[1:], last]] == [
        '{"status": null, "total": 1, "gift": true, "parts": [{"code": "é", "parts": []}]}',
        f"Text: {NO_TEXT}",
        '{"status": null, "total": null, "gift": null, "parts": []}',
        "Text: The document.",
    ]


def test_a_schema_without_null_is_not_told_of_it():
    assert "null" not in str(Prompt(Schema(Part), "", []).messages("a"))
