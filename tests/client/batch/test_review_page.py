"""The review page in a real browser."""

import datetime
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field

from structgen.client import exact_json
from tests.client.fake_server import document_of, reply
from tests.client.reviewing import serving

expect = pytest.importorskip("playwright.sync_api", reason="the browser tests need the playwright package").expect

MARKUP = '<img src=x onerror="window.ran=1"></textarea>'
LETTER = f"🦊🦊 To Ann Lee {MARKUP}\n" + "Nothing here.\n" * 80 + "🦊 Ann Lee🦊 of Oslo paid $1,234.50 on 3 March 2024."
SIMPLE = {
    "type": "object",
    "properties": {
        "<b>name</b>": {"type": "string", "x-verbatim": True, "description": MARKUP},
        "city": {"type": ["string", "null"]},
        "total": {"type": ["number", "null"], "minimum": 0},
        "day": {"type": ["string", "null"], "format": "date"},
    },
    "required": ["<b>name</b>", "city", "total", "day"],
}


class Card(BaseModel):
    kind: Literal["card"]
    digits: int = Field(ge=0)


class Cash(BaseModel):
    kind: Literal["cash"]


class Item(BaseModel):
    name: str
    size: Literal["small", "large"] | None
    parts: list["Item"] = []


class Order(BaseModel):
    serial: int
    price: Decimal
    is_paid: bool
    due: datetime.date | None
    payment: Card | Cash | None
    items: list[Item]
    extra: dict[str, Any]


def extract(command):
    """Playwright has an event loop in this thread, so the command needs another."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(command.run).result()


@contextmanager
def opened(browser, command, audit=None):
    """The page. It must raise no error, break no rule of its policy and ask no other host for anything."""
    with serving(command, audit) as url, browser.new_context() as context:
        page, faults, own = context.new_page(), [], url.partition("/#")[0]
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.removeprefix("blob:").startswith(own) or faults.append(request))
        page.goto(url)
        settle(page)
        yield page
        assert faults == []


def settle(page):
    page.wait_for_selector("body[aria-busy=false]")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settle(page)


def box(page, name):
    return page.get_by_label(name, exact=True)


def select(page, words):
    """Drag the mouse over some words of the document."""
    left, right, middle = page.evaluate(
        """words => {
          const texts = document.createTreeWalker(document.getElementById("document"), NodeFilter.SHOW_TEXT);
          while (!texts.nextNode().data.includes(words));
          const range = new Range(), start = texts.currentNode.data.indexOf(words);
          range.setStart(texts.currentNode, start);
          range.setEnd(texts.currentNode, start + words.length);
          const { left, right, top, bottom } = range.getBoundingClientRect();
          return [left + 1, right - 1, (top + bottom) / 2];
        }""",
        words,
    )
    page.mouse.move(left, middle)
    page.mouse.down()
    page.mouse.move(right, middle)
    page.mouse.up()
    settle(page)


def test_records_are_corrected_from_the_document_and_accepted_by_key(browser, command, server):
    def answer(body):
        is_letter = "Ann" in document_of(body)
        value = {"<b>name</b>": "Ann Lee" if is_letter else "Bo", "city": None, "total": None, "day": None}
        start = LETTER.rindex("Ann")
        spans = {"/<b>name<~1b>": (start, start + len("Ann Lee"))}
        return reply(value, 0.25, source_spans=spans) if is_letter else reply(value, 0.75)

    server.answer = answer
    command.write_schema(SIMPLE)
    command.write_input([{"id": "sure", "text": "Bo paid."}, {"id": MARKUP, "text": LETTER}])
    assert extract(command) == 0
    with opened(browser, command) as page:
        assert (page.text_content("#row"), page.text_content("#document")) == (MARKUP, LETTER)
        assert page.locator("mark:not(.guessed)").all_text_contents() == ["Ann Lee"]
        assert page.locator("mark").evaluate("mark => mark.nextSibling.data").startswith("🦊 of Oslo")
        expect(page.locator("mark")).to_be_in_viewport()
        assert page.locator(".confidence:has(meter)").first.text_content() == "25%"
        assert page.locator("main img, main b").count() == 0 and page.evaluate("window.ran") is None

        box(page, "city").press_sequentially("banu")  # Each of these letters is also a command.
        assert (page.text_content("#row"), page.text_content("#progress")) == (MARKUP, "0 of 2 reviewed")
        for name, words in (("city", "Oslo"), ("day", "3 March 2024")):
            box(page, name).focus()
            select(page, words)
        box(page, "total").fill("-1")
        press(page, "Control+Enter")
        expect(page.locator(".field:has(> .control > [aria-label=total]) > .problem")).to_contain_text("minimum")
        select(page, "$1,234.50")
        assert page.locator("mark").all_text_contents() == ["Ann Lee", "Oslo", "$1,234.50", "3 March 2024"]
        expect(box(page, "total")).to_be_focused()

        press(page, "Escape", "n", "b")
        assert box(page, "day").input_value() == "2024-03-03"
        press(page, "a")
        assert page.text_content("#row") == "sure"
        press(page, "u")  # This record has no verdict, so the last one is taken back. What was entered stays.
        assert (page.text_content("#progress"), box(page, "total").input_value()) == ("0 of 2 reviewed", "1234.50")
        press(page, "a", "a", "u")
        assert (page.text_content("#row"), page.text_content("#progress")) == ("sure", "1 of 2 reviewed")
        with page.expect_download() as download:
            page.click("#download")
        label = json.loads(download.value.path().read_text(encoding="utf-8"))
    right = {"<b>name</b>": "Ann Lee", "city": "Oslo", "total": 1234.5, "day": "2024-03-03"}
    assert label == {"id": MARKUP, "text": LETTER, "value": right, "picked": True}
    assert [record.get("reviewed") for record in command.records()] == [None, "corrected"]
    assert '"total": 1234.50' in command.output.read_text(encoding="utf-8")


def test_a_value_without_a_span_is_marked_where_it_is_a_whole_word(browser, command, server):
    server.answer = lambda body: reply({"echo": ["50", "thin_crust", "ham", "東京", "(", "none", "Lee Inc."]})
    command.write_schema({"properties": {"echo": {"type": "array", "items": {"type": "string"}}}})
    command.write_input(["🦊 Graham paid 1.50 ( or 50 ) for Thin\ncrust, Ham, 東京で LEE, INC."])
    assert extract(command) == 0
    with opened(browser, command) as page:
        marked = page.locator("mark.guessed").all_text_contents()
    assert marked == ["(", "50", "Thin\ncrust", "Ham", "東京", "LEE, INC."]


def test_the_editor_follows_a_pydantic_schema_and_fills_in_a_failed_record(browser, command, server):
    server.answer = lambda body: reply('{"serial', finish="length")
    command.write_schema(Order.model_json_schema())
    command.write_input(["An order."])
    assert extract(command) == 1
    with opened(browser, command, audit=5) as page:
        press(page, "a")
        assert page.locator(".problem:not(:empty)").all_text_contents() == ["this needs a value"] * 4
        box(page, "serial").fill("123456789012345678901234567890")
        box(page, "price").fill("0.10")
        box(page, "is_paid").select_option("true")
        box(page, "due").fill("2024-02-30")
        box(page, "payment").select_option("Card")
        box(page, "digits").fill("-4")
        for number, name in enumerate(("wrong", "pizza"), 1):
            box(page, "Add to items").click()
            box(page, "name").nth(number - 1).fill(name)
        page.get_by_text("Remove").first.click()
        box(page, "size").select_option("large")
        box(page, "extra").fill("{oops")
        press(page, "Control+Enter")
        assert "JSON" in page.text_content("#status")
        box(page, "extra").fill('{"__proto__": [1.0]}')
        press(page, "Control+Enter")
        problems = page.locator(".problem:not(:empty)").all_text_contents()
        assert problems == ['"2024-02-30" is not a valid date', "-4 is less than the minimum of 0"]
        box(page, "due").fill("")
        box(page, "digits").fill("4")
        page.click("#as-json")
        page.click("#as-json")
        press(page, "a")
        assert page.text_content("#verdict") == "corrected" and "--max-error" in page.text_content("#advice")
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    record = exact_json.loads(command.output.read_text())
    assert record["error"] is None
    assert exact_json.dumps(record["value"]) == (
        '{"serial": 123456789012345678901234567890, "price": 0.10, "is_paid": true, "due": null, '
        '"payment": {"kind": "card", "digits": 4}, "items": [{"name": "pizza", "size": "large"}], '
        '"extra": {"__proto__": [1.0]}}'
    )
