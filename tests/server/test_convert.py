"""POST /convert."""

import asyncio
import base64
import errno
import io
import threading
from email.message import EmailMessage

import httpx
import PIL.Image
import pytest

from structgen.client.files import workers
from structgen.client.files.contents import Contents
from structgen.server.app import create_app
from structgen.server.config import ServerConfig
from structgen.server.extract import convert


class Model:
    def __init__(self, takes_images):
        self.takes_images = takes_images

    async def model_info(self):
        return {"has_image_understanding": self.takes_images}


def client(takes_images=False, **flags):
    app = create_app(Model(takes_images), ServerConfig(**flags))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


def post(name, content, **settings):
    return asyncio.run(client(**settings).post("/convert", params={"name": name}, content=content))


def scan(pages, kind="TIFF"):
    file = io.BytesIO()
    first, *rest = (PIL.Image.linear_gradient("L").resize((20 + number, 20)) for number in range(pages))
    first.save(file, kind, save_all=True, append_images=rest)
    return file.getvalue()


def test_a_file_gives_the_text_that_a_person_sees():
    reply = post("ü/../a.html", "<script>no()</script><p>Zoë paid &euro;5.</p>".encode()).json()
    assert reply == {"text": "Zoë paid €5.", "images": [], "notices": []}


def test_a_guessed_encoding_is_named_with_advice_that_applies_here():
    text = "Zamówienie złożył Paweł w Łodzi. Proszę wysłać je do środy."
    reply = post("a.txt", text.encode("cp1250")).json()
    assert reply["text"] == text and reply["notices"][0].endswith("is wrong, save it as UTF-8.")


def test_scanned_pages_are_images_up_to_a_limit():
    reply = post("fax.tiff", scan(convert.MAX_SCANS + 2), takes_images=True).json()
    images = [PIL.Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in reply["images"]]
    assert (reply["text"], [image.width for image in images]) == ("", list(range(20, 28)))
    assert reply["notices"] == ["Left out: scanned page 9 and 1 more, since only 8 go into one request"]


def test_what_is_left_out_beside_text_is_named():
    mail = EmailMessage()
    mail.set_content("See the attached.")
    mail.add_attachment(b"%PDF-1.7 cut", maintype="application", subtype="pdf", filename="cut.pdf")
    mail.add_attachment(scan(1, "PDF"), maintype="application", subtype="pdf", filename="scan.pdf")
    reply = post("a.eml", mail.as_bytes()).json()
    assert "See the attached." in reply["text"] and not reply["images"]
    assert "cut.pdf" in reply["notices"][0] and "page 1 of scan.pdf, since" in reply["notices"][1]


@pytest.mark.parametrize(
    ("name", "content", "flags", "status", "cause"),
    [
        ("a.pdf", b"%PDF-1.7 cut", {}, 400, "a.pdf: "),
        ("a.docx", b"", {}, 400, "a.docx: it is empty"),
        ("a.tiff", scan(2), {}, 400, "takes no images"),
        ("a.txt", b"text", {"api_key": "k"}, 401, "key"),
        ("a.txt", b"text", {"max_body_bytes": 3}, 413, "--max-body-bytes"),
        ("a.txt", b"text", {"max_pending_files": 0}, 400, "--max-pending-files 0"),
    ],
    ids=["damaged", "empty", "scan", "key", "size", "off"],
)
def test_refusals(name, content, flags, status, cause):
    error = post(name, content, **flags).json()["error"]
    assert error["code"] == status and cause in error["message"]


def test_a_form_or_a_missing_name_is_refused():
    assert "--data-binary" in asyncio.run(client().post("/convert?name=a.txt", files={"file": b"text"})).text
    assert asyncio.run(client().post("/convert", content=b"text")).json()["error"]["param"] == "name"


def test_a_slow_file_holds_up_no_other_route_and_the_queue_is_bounded(monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def slow(file):
        began.set()
        assert may_end.wait(60)
        return Contents("late")

    async def run(http):
        first = asyncio.ensure_future(http.post("/convert?name=a", content=b"a"))
        await asyncio.to_thread(began.wait, 60)
        meanwhile = [await http.get("/model_info"), await http.post("/convert?name=b", content=b"b")]
        may_end.set()
        return [*meanwhile, await first, await http.post("/convert?name=b", content=b"b")]

    monkeypatch.setattr(convert, "read", slow)
    assert [reply.status_code for reply in asyncio.run(run(client(max_pending_files=1)))] == [200, 503, 200, 200]


@pytest.mark.parametrize("mishap", ["killed", "no descriptors"])
def test_a_mishap_of_the_machine_is_no_fault_of_the_file(mishap, monkeypatch):
    def take(_):
        if mishap != "killed":
            raise OSError(errno.EMFILE, "Too many open files")
        worker = workers.ChildProcess(workers.PROGRAM, {})
        worker.kill()
        return worker

    monkeypatch.setattr(workers.Workers, "_take", take)
    response = post("a.html", b"<p>Fine.</p>")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
