"""Extracting from files in Python: pages and boxes, scans, and what cannot be read."""

import base64
import io
import json

import pytest
from PIL import Image

from structgen import ChunkError, Document, InputError
from tests.client.fake_server import FakeServer, document_of, reply
from tests.client.files.making import mail, pdf, picture, scan

NAMES = {
    "type": "object",
    "properties": {"names": {"type": "array", "items": {"type": "string", "x-verbatim": True}}},
    "required": ["names"],
}


def names_in(body):
    """A model that quotes each word in capitals, and of a scan says how light it is."""
    if "image_data" in body:
        assert "x-verbatim" not in json.dumps(body["sampling_params"]["json_schema"])
        (image,) = body["image_data"]
        shade = Image.open(io.BytesIO(base64.b64decode(image))).convert("L").getpixel((9, 9))
        return reply({"names": [f"shade {round(shade, -1)}"]})
    text = document_of(body)
    names = [word for word in text.split() if word.isupper()]
    spans = {f"/names/{n}": (text.index(name), text.index(name) + len(name)) for n, name in enumerate(names)}
    return reply({"names": names}, source_spans=spans)


def model(*, takes_images):
    server = FakeServer(names_in)
    server.info = {"has_image_understanding": takes_images}
    return server


def places(result):
    return [(report.get("attachment"), report.get("page"), len(report.get("boxes", ()))) for report in result.fields]


def test_values_of_any_chunk_get_their_page_and_boxes(connect):
    filler = "Nothing of note stands here.\n" * 20
    document = Document.from_bytes(pdf(f"Sold to ACME\n{filler}", filler, f"{filler}by BETA"), "a.pdf")
    result = connect(server := model(takes_images=False)).extract(document, NAMES, chunk_tokens=150)
    assert len(server.bodies) > 2 and result.value == {"names": ["ACME", "BETA"]}
    assert places(result) == [(None, 1, 1), (None, 3, 1)]
    assert document.text[slice(*result.fields[1]["source_span"])] == "BETA"
    assert result.fields[1]["boxes"][0]["bottom"] == pytest.approx(350 / 800, abs=0.01)


@pytest.mark.parametrize("stream", [False, True])
def test_scans_are_read_one_by_one_and_merged_in_order(connect, stream):
    files = ("a.pdf", pdf(scan(50), "to ACME", scan(100), "by BETA")), ("b.tif", picture(scan(150), scan(200)))
    document = Document.from_bytes(mail("from GAMMA", *files).as_bytes(), "a.eml")
    outcome = connect(model(takes_images=True)).extract(document, NAMES, stream=stream)
    result = list(outcome)[-1] if stream else outcome
    assert result.value["names"] == ["GAMMA", "shade 50", "ACME", "shade 100", "BETA", "shade 150", "shade 200"]
    in_pdf = [("a.pdf", 1, 0), ("a.pdf", 2, 1), ("a.pdf", 3, 0), ("a.pdf", 4, 1)]
    assert places(result) == [(None, None, 0), *in_pdf, ("b.tif", 1, 0), ("b.tif", 2, 0)]


def test_a_scan_fails_with_a_model_that_takes_no_images(connect):
    client = connect(server := model(takes_images=False))
    with pytest.raises(InputError, match="page 1 is a scan or a picture, and this model takes no images"):
        client.extract(Document.from_bytes(pdf(scan(), scan()), "a.pdf"), NAMES)
    assert not server.bodies
    with pytest.raises(ChunkError, match="1 of 2 chunks failed, first: page 2 is a scan") as raised:
        client.extract(Document.from_bytes(pdf("to ACME", scan()), "a.pdf"), NAMES)
    assert raised.value.partial.value == {"names": ["ACME"]} and places(raised.value.partial) == [(None, 1, 1)]


def test_an_attachment_that_cannot_be_read_fails_the_record_and_keeps_the_rest(connect):
    content = mail("from GAMMA", ("a.pdf", pdf("x", encrypt="password")), ("b.txt", b"to ACME")).as_bytes()
    (result,) = connect(model(takes_images=True)).extract_many([Document.from_bytes(content, "a.eml")], NAMES)
    assert result.value == {"names": ["GAMMA", "ACME"]}
    assert "attachment a.pdf: the PDF is encrypted" in str(result.error)
