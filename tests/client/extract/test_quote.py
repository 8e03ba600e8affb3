"""The type of a string that is copied from the document across line breaks."""

from pydantic import BaseModel, Field

from structgen import Quote
from tests.client.fake_server import FakeServer, in_turn, reply


class Letter(BaseModel):
    address: Quote | None = Field(max_length=40)


def test_a_quote_asks_for_words_and_sends_the_document_as_its_source(connect):
    server, document = FakeServer(in_turn(reply({"address": "Mill Road, Eastwick"}))), "Mill Road,\nEastwick"
    assert connect(server).extract(document, Letter).value == Letter(address="Mill Road, Eastwick")
    assert server.bodies[0]["source"] == document
    branch = Letter.model_json_schema()["properties"]["address"]["anyOf"][0]
    assert branch == {"type": "string", "maxLength": 40, "x-verbatim": "words"}
