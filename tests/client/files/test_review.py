"""The review page shows a value's boxes on its page, in a real browser."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client.batch.test_review_page import expect, opened
from tests.client.fake_server import document_of, reply
from tests.client.files.making import mail, pdf

QUOTES = {"sender": "GAMMA", "buyer": "ACME", "seller": "BETA\nLTD"}


def quoting(body):
    starts = {name: document_of(body).index(quote) for name, quote in QUOTES.items()}
    return reply(QUOTES, source_spans={f"/{name}": (at, at + len(QUOTES[name])) for name, at in starts.items()})


def test_boxes_are_drawn_on_the_page_of_the_chosen_value(browser, command, server):
    server.answer = quoting
    command.write_schema(
        {"type": "object", "properties": {key: {"type": "string"} for key in QUOTES}, "required": [*QUOTES]}
    )
    path = command.folder / "a.eml"
    path.write_bytes(mail("from GAMMA", ("<b>.pdf", pdf("to ACME", "\n" * 44 + "by BETA\nLTD"))).as_bytes())
    with ThreadPoolExecutor() as pool:  # Playwright has an event loop in this thread.
        assert pool.submit(command.run, source="a.eml").result() == 0
    with opened(browser, command) as page:
        sender, buyer, seller = page.locator("#editor textarea").all()
        seller.click()
        expect(page.locator(".box.chosen")).to_have_count(2)
        expect(page.locator(".box.chosen").first).to_be_in_viewport()
        expect(page.locator("#page-menu")).to_have_value("Page 2 of <b>.pdf")
        box, image = page.locator(".box").first.bounding_box(), page.locator(".sheet img").bounding_box()
        shown = (box["x"] - image["x"]) / image["width"], (box["y"] - image["y"]) / image["height"]
        stored = command.records()[0]["fields"][2]["boxes"][0]
        assert shown == pytest.approx((stored["left"], stored["top"]), abs=0.003)

        sender.click()  # It stands in the mail's body, on no page.
        expect(page.locator("mark.chosen")).to_be_visible()
        buyer.click()
        expect(page.locator(".box")).to_have_count(1)
        page.get_by_text("Show the text").click()
        seller.click()
        expect(page.locator("mark.chosen")).to_be_visible()

        path.write_bytes(b"Another")
        page.get_by_text("Show the page").click()
        expect(page.locator("#pages")).to_contain_text("has been changed or moved")
