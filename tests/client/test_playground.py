"""The playground in a real browser, against a real server with a tiny random model."""

import json
import shutil
import subprocess

import pytest

from tests.server.live import live_server

KEY = "playground-key"
MARKUP = "🦊 <img src=x onerror=\"window.ran=1\"> '$(echo ran)'\nBODY\n</textarea><script>window.ran=1</script>"
SCHEMA = {
    "type": "object",
    "properties": {
        "<b>tag</b>": {"enum": [MARKUP], "description": "<i>markup</i>"},
        "quote": {"type": "string", "maxLength": 20, "x-verbatim": True},
        "sure": {"type": ["boolean", "null"]},
    },
    "required": ["<b>tag</b>", "quote", "sure"],
}
SCHEMA_TEXT = json.dumps(SCHEMA, indent=1)
# The reply to /extract stays open after one event, until `window.breakStream()` or an abort.
HALF_A_STREAM = """() => {
  const real = fetch;
  window.fetch = async (path, request) => path !== "extract" ? real(path, request) : new Response(new ReadableStream({
    start(stream) {
      stream.enqueue(new TextEncoder().encode('data: {"text": "{", "fields": [], "partial": true}\\n\\n'));
      window.breakStream = () => stream.error(new TypeError("network error"));
      request.signal.onabort = () => stream.error(request.signal.reason);
    },
  }));
}"""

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
        page.fill("#schema", SCHEMA_TEXT)
        yield page
        assert faults == []


def extract(page):
    page.click("#run")
    expect(page.locator("#stop")).to_be_disabled()
    return page.text_content("#status")


def drop(page, selector, *files):
    make = """(files) => {
      const transfer = new DataTransfer();
      for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
      return transfer;
    }"""
    transfer = page.evaluate_handle(make, [[name, list(content)] for name, content in files])
    page.dispatch_event(selector, "drop", {"dataTransfer": transfer})


def is_in_view(page, editor, selector):
    outer, inner = (page.locator(found).first.bounding_box() for found in (editor, f"{editor} {selector}"))
    return outer["y"] <= inner["y"] < outer["y"] + outer["height"]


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
    assert sent.value.post_data_json == {"text": MARKUP, "json_schema": SCHEMA_TEXT, "stream": True}


def test_a_schema_error_shows_at_its_place(page):
    faults = [
        ('"anyOf": [{"type": "null"}, {"type": "strng"}]', '"type"', "strng"),
        ('"enum": ["a", "b",]', ",", "no comma may stand before ]"),
        ('"type": "null",', ",", "no comma may stand before }"),
        ('"x-verbatim": True', "True", "write true for True"),
        ("\"type\": 'a string'", "'a string'", "straight double quotes"),
        ('"type": “string”', "“string”", "straight double quotes"),
        ('"type": string', "string", "a string in double quotes"),
        ('type: "string"', "type", "a key in double quotes"),
        ('"title": "🦊" "type": "null"', '"type"', "a comma or }"),
        ('"pattern": "\\d+"', '"\\d+"', "backslash"),
        ("// why", "// why", "no comments"),
        ('"type":\u00a0"null"', "\u00a0", "U+00A0"),
    ]
    for fault, marked, cause in faults:
        page.fill("#schema", '{"type": "object",' + "\n" * 99 + '"properties": {"a/<b>": {' + fault + "\n}}}")
        page.evaluate("document.getElementById('schema-editor').scrollTop = 0")
        assert extract(page) == "Mend the schema first."
        problem = page.text_content("#problems .error")
        assert problem.startswith("Line 100: ") and cause in problem
        assert page.locator("#schema-marks .fault").all_text_contents() == [marked]
        assert is_in_view(page, "#schema-editor", ".fault")
    page.fill("#schema", '{"type": "object"')
    assert page.text_content("#status") == ""
    expect(page.locator("#problems")).to_contain_text("the text ends where")


def test_an_empty_text_and_a_wrong_key_point_to_their_boxes(page):
    page.fill("#text", " ")
    assert extract(page).startswith("The text is empty.")
    expect(page.locator("#text")).to_be_focused()
    page.fill("#text", "a")
    for key, cause in [("wrong", "is wrong"), ("", "needs an API key"), ("ключ", "cannot be sent")]:
        page.fill("#key", key)
        assert page.text_content("#status") == ""
        assert cause in extract(page)
        expect(page.locator("#key[aria-invalid]")).to_be_focused()


def test_the_work_outlasts_a_reload_and_a_visit_elsewhere(page, url):
    long_schema = SCHEMA_TEXT.replace("\n", "\n" * 4)
    page.fill("#schema", long_schema)
    extract(page)
    shown = [page.inner_html(part) for part in ("#output", "#fields", "#text-marks", "#caveat")]
    for leave_and_return in (page.reload, lambda: (page.goto(f"{url}/metrics"), page.go_back())):
        leave_and_return()
        assert (page.input_value("#text"), page.input_value("#schema")) == (MARKUP, long_schema)
        assert [page.inner_html(part) for part in ("#output", "#fields", "#text-marks", "#caveat")] == shown
        assert page.eval_on_selector("#schema", "box => box.scrollHeight <= box.clientHeight")
    assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.fill("#text", "Another text")
    page.reload()
    assert (page.text_content("#caveat"), page.locator("#text-marks mark").count()) == ("From before your last edit", 0)


def test_a_text_that_cannot_be_kept_is_named_and_costs_nothing_else(page):
    page.evaluate("""() => {
      for (let size = 1 << 23; size > 500; size >>= 1) try { sessionStorage[size] = "a".repeat(size); } catch {}
    }""")
    page.fill("#text", "long " * 1000)
    assert "keep the text over a reload" in page.text_content("#unsaved")
    page.reload()
    assert page.input_value("#schema") == SCHEMA_TEXT


def test_messages_go_when_they_stop_being_true(page):
    extract(page)
    page.click("#copy-curl")
    expect(page.locator("#copied")).to_have_text("Copied.")
    page.fill("#text", "Another text")
    assert [page.text_content(part) for part in ("#status", "#copied")] == ["", ""]
    assert page.is_hidden("#call") and page.text_content("#caveat") == "From before your last edit"


def test_a_dropped_or_chosen_file_becomes_the_text(page):
    other = page.context.new_page()
    other.set_content("<p>Zoë paid 40 euros.</p>")
    drop(page, "body", ("<b>&.pdf", other.pdf()))
    expect(page.locator("#file-status")).to_have_text("Read <b>&.pdf.")
    assert page.input_value("#text") == "Zoë paid 40 euros."
    assert extract(page).startswith("Valid.")
    with page.expect_file_chooser() as chooser:
        page.click("#choose")
    chooser.value.set_files({"name": "a.txt", "mimeType": "text/plain", "buffer": "Grüße".encode("utf-16")})
    expect(page.locator("#text")).to_have_value("Grüße")
    for files, cause in [([("cut.pdf", b"%PDF-1.7")], "cut.pdf: "), ([("a", b"a"), ("b", b"b")], "one file at a time")]:
        drop(page, "#text", *files)
        expect(page.locator("#file-status.error")).to_contain_text(cause)
        assert page.input_value("#text") == "Grüße"
    drop(page, "#schema", ("s.json", '{"type": "null"}'.encode("utf-8-sig")))
    expect(page.locator("#schema")).to_have_value('{"type": "null"}')


def test_a_scan_is_kept_and_sent_as_an_image(page):
    image = "data:image/gif;base64,R0lGODlhAQABAAAAACw="
    page.route("**/convert?*", lambda route: route.fulfill(json={"text": "", "images": [image], "notices": []}))
    drop(page, "body", ("a.gif", b"a"))
    expect(page.locator("#images img")).to_have_count(1)
    page.reload()
    page.fill("#key", KEY)
    with page.expect_request("**/extract") as sent:
        assert "image" in extract(page)  # This model takes none.
    assert (sent.value.post_data_json["text"], sent.value.post_data_json["images"]) == ("", [image])
    page.click("#remove-images")
    assert extract(page).startswith("The text is empty.")


def test_stop_works_during_the_schema_check(page):
    page.route("**/check", lambda route: None)
    page.click("#run")
    page.click("#stop")
    expect(page.locator("#status")).to_have_text("Stopped.")


def test_a_double_click_runs_and_half_a_record_is_called_unfinished(page):
    page.evaluate(HALF_A_STREAM)
    endings = {"breakStream()": "connection broke", "document.getElementById('stop').click()": "Stopped."}
    for end, message in endings.items():
        page.dblclick("#run")
        expect(page.locator("#caveat")).to_be_empty()
        expect(page.locator("#output")).to_have_text("{")
        assert page.text_content("#status") == "Running…"
        page.evaluate(end)
        expect(page.locator("#status")).to_contain_text(message)
        assert page.text_content("#caveat") == "Unfinished, and not validated"


def test_it_fits_a_phone_and_scrolls_to_a_fields_source(page):
    page.set_viewport_size({"width": 390, "height": 800})
    name = "a_long_name_" * 8
    quote = {"type": "string", "pattern": "^Zed$", "x-verbatim": True}
    page.fill("#schema", json.dumps({"type": "object", "properties": {name: quote}, "required": [name]}))
    page.fill("#text", "a\n" * 80 + "Zed" + "\na" * 80)
    assert extract(page).startswith("Valid.")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert is_in_view(page, "#text-editor", "mark")
    page.evaluate("document.getElementById('text-editor').scrollTop = 0")
    page.click("#fields tr")
    expect(page.locator("#text-marks .chosen")).to_be_in_viewport()


@pytest.mark.parametrize("language", ["python", "curl"])
def test_the_copied_call_gives_the_same_output(page, monkeypatch, capsys, language):
    extract(page)
    page.click(f"#copy-{language}")
    expect(page.locator("#copied")).to_have_text("Copied.")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code and "STRUCTGEN_API_KEY" in code
    monkeypatch.setenv("STRUCTGEN_API_KEY", KEY)
    if language == "python":
        exec(code, {})
        output = capsys.readouterr().out.removesuffix("\n")
    elif shutil.which("curl"):
        output = json.loads(subprocess.run(code, shell=True, capture_output=True, check=True).stdout)["text"]
    else:
        pytest.skip("curl is not installed")
    assert output == page.text_content("#output")


def test_the_docs_page_needs_no_other_host_and_takes_the_key(page, url):
    page.goto(f"{url}/docs")
    page.get_by_role("button", name="Authorize").first.click()
    page.locator(".auth-container input").fill(KEY)
    page.locator(".auth-container .authorize").click()
    page.locator(".btn-done").click()
    route = page.locator(".opblock-get", has=page.locator('[data-path="/model_info"]'))
    route.locator(".opblock-summary-control").click()
    route.get_by_role("button", name="Try it out").click()
    route.get_by_role("button", name="Execute").click()
    expect(route.locator(".live-responses-table")).to_contain_text("served_model_name")
