"""A file that cannot be read fails alone, with the cause."""

import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from structgen import InputError
from structgen.client.files import reading, workers
from structgen.client.files.contents import FileLimits
from structgen.client.files.reading import read_bytes
from tests.client.files.making import INBOX, pdf, picture, rezipped, scan

WORD = (INBOX / "windows.docx").read_bytes()
OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)
SMALL = FileLimits(file_mb=1, unpacked_mb=2, characters=1000)


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "Text")
    return buffer.getvalue()


BAD_FILES = {
    "empty.pdf": (b"", "it is empty"),
    "cut.pdf": (pdf("Text")[:300], "damaged or cut off"),
    "login.pdf": (b"<html>Please log in</html>", "not a PDF"),
    "locked.pdf": (pdf("Text", encrypt="password"), "encrypted"),
    "blank.pdf": (pdf(""), "holds no text"),
    "long.pdf": (pdf(*["Some words.\n" * 30] * 4), "limit of 1,000 characters"),
    "huge.pdf": (bytes(2 << 20), "it has 2 MB, more than the limit of 1 MB"),
    "cut.docx": (WORD[:9000], "damaged or cut off"),
    "flipped.docx": (WORD[:3000] + bytes(20) + WORD[3020:], "damaged"),
    "half.docx": (rezipped(WORD, {"word/document.xml": lambda part: part[:-900]}), "damaged"),
    "bomb.docx": (rezipped(WORD, {"word/document.xml": lambda part: part + b" " * (4 << 20)}), "unpacks to 5 MB"),
    "locked.xlsx": (OLE + "EncryptedPackage".encode("utf-16-le"), "encrypted"),
    "old.doc": (OLE, "old format of Office"),
    "files.zip": (zipped("a.txt"), "zip archive"),
    "cut.rtf": (rb"{\rtf1 Total 4", "cut off"),
    "cut.tiff": (picture(scan())[:20], "damaged"),
    "note.eml": (b"Just some words.", "not an e-mail"),
    "locked.eml": (b"Content-Type: application/pkcs7-mime\n\nMIAG", "encrypted"),
    "script.html": (b"<script>draw()</script>", "holds no text"),
    "program": (bytes(range(256)) * 4, "binary"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_the_cause_is_named(name):
    content, cause = BAD_FILES[name]
    with pytest.raises(InputError, match=cause):
        read_bytes(content, name, SMALL)


@pytest.fixture
def faulty(monkeypatch):
    """Reads a file of a name with `faulty_worker`, and gives the worker's process id."""
    monkeypatch.setattr(workers, "PROGRAM", "tests.client.files.faulty_worker")
    monkeypatch.setattr(reading, "WORKERS", pool := workers.Workers())
    yield lambda name, **limits: int(read_bytes(b"%PDF-", name, FileLimits(**limits)).text)
    pool.close()


@pytest.mark.parametrize(
    ("name", "limits", "cause"),
    [
        ("hangs.pdf", {"seconds": 0.2}, "longer than the limit of 0.2 s"),
        ("swells.pdf", {"memory_mb": 120}, "more than the limit of 120 MB of memory"),
        ("crashes.pdf", {}, "killed by signal 6"),
    ],
)
def test_a_worker_serves_many_files_and_is_replaced_after_a_fault(faulty, name, limits, cause):
    first = faulty("good.pdf")
    assert faulty("good.pdf") == first != os.getpid()
    with pytest.raises(InputError, match=cause):
        faulty(name, **limits)
    assert not psutil.pid_exists(first)
    assert faulty("good.pdf") != first


def test_an_idle_worker_exits_and_is_replaced(faulty):
    first = faulty("impatient.pdf")
    assert os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT).si_status == 0
    assert faulty("good.pdf") != first


def test_a_worker_that_is_about_to_exit_gets_no_file(faulty, monkeypatch):
    first = faulty("good.pdf")
    monkeypatch.setattr(workers, "IDLE_S", 0)
    assert faulty("good.pdf") != first and not psutil.pid_exists(first)


def test_a_hanging_file_holds_up_no_other(faulty):
    with ThreadPoolExecutor() as threads:
        hanging = threads.submit(faulty, "hangs.pdf")
        assert all(faulty("good.pdf") for _ in range(20)) and not hanging.done()
        reading.WORKERS.close()
        assert isinstance(hanging.exception(), InputError)
