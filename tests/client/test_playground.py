"""The playground in a real browser, against a real server with a tiny random model."""

import json
import shutil
import subprocess

import pytest

from tests.server.live import live_server

KEY = "playground-key"
MARKUP = "🦊 <img src=x onerror=\"window.ran=1\"> '$(echo ran)' </textarea><script>window.ran=1</script>"
SCHEMA = {
    "type": "object",
    "properties": {
        "<b>tag</b>": {"enum": [MARKUP], "description": "<i>markup</i>"},
        "quote": {"type": "string", "maxLength": 20, "x-verbatim": True},
        "sure": {"type": ["boolean", "null"]},
    },
    "required": ["<b>tag</b>", "quote", "sure"],
}

sync_api = pytest.importorskip("playwright.sync_api", reason="the browser tests need the playwright package")
expect = sync_api.expect


@pytest.fixture(scope="module")
def url(browser, tiny_model_dir):
    with live_server(tiny_model_dir, api_key=KEY) as server:
        yield server.url


@pytest.fixture
def page(browser, url):
    """The page with the key and the markup filled in. It must raise no error and ask no other host for anything."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        page.fill("#key", KEY)
        page.fill("#text", MARKUP)
        page.fill("#schema", json.dumps(SCHEMA, indent=1))
        yield page
        assert faults == []


def extract(page):
    page.click("#run")
    expect(page.locator("#run")).to_have_text("Extract")
    return page.text_content("#status")


def test_markup_stays_text_and_the_source_is_highlighted(page):
    with page.expect_request("**/extract") as sent:
        assert extract(page).startswith("Valid.")
    value = json.loads(page.text_content("#output"))
    assert value["<b>tag</b>"] == MARKUP
    assert page.locator("#text-marks mark").all_text_contents() == [value["quote"]]
    rows = [row.locator("td").all_text_contents() for row in page.locator("#fields tr").all()]
    assert [json.loads(row[1]) for row in rows] == list(value.values())
    assert (rows[0][0], rows[0][2], rows[2][2][-1]) == ("/<b>tag<~1b>", "forced", "%")
    assert page.locator("main img, main script, main b, main i").count() == 0
    assert page.evaluate("window.ran") is None
    assert sent.value.post_data_json == {"text": MARKUP, "json_schema": json.dumps(SCHEMA, indent=1), "stream": True}


@pytest.mark.parametrize(
    ("schema", "marked"),
    [
        ('{"type": "object",\n "properties": {"a/<b>": {"anyOf": [{"type": "null"},\n {"type": "strng"}]}}}', '"type"'),
        ('{"type": "object",\n "properties": {},\n ?}', "?"),
    ],
)
def test_a_schema_error_shows_at_its_place(page, schema, marked):
    page.fill("#schema", schema)
    expect(page.locator("#problems .error")).to_contain_text("Line 3: ")
    assert page.locator("#schema-marks .fault").all_text_contents() == [marked]
    assert extract(page) == "Mend the schema first."


def test_an_empty_text_is_reported(page):
    page.fill("#text", " ")
    assert extract(page) == "the document is empty"


def test_a_wrong_key_is_reported(page):
    page.fill("#key", "wrong")
    assert "key" in extract(page)


@pytest.mark.parametrize("language", ["python", "curl"])
def test_the_copied_call_gives_the_same_output(page, monkeypatch, capsys, language):
    extract(page)
    page.click(f"#copy-{language}")
    expect(page.locator("#copied")).to_have_text("Copied.")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code
    monkeypatch.setenv("STRUCTGEN_API_KEY", KEY)
    if language == "python":
        exec(code, {})
        output = capsys.readouterr().out.removesuffix("\n")
    elif shutil.which("curl"):
        output = json.loads(subprocess.run(code, shell=True, capture_output=True, check=True).stdout)["text"]
    else:
        pytest.skip("curl is not installed")
    assert output == page.text_content("#output")
