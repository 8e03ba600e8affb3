"""CPU time and peak memory of reading a PDF, by its pages, beside pdfplumber, which also gives each character's box.

pip install pdfplumber
python -m benchmarks.client.pdf_pages [PAGES ...]      # from the repository's root; default 20 200

The time is that of a process and its workers, with their start. The memory is that of the largest of them.
`structgen extract` runs against a mock server.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.client.memory import measure
from tests.client.command import Command
from tests.client.fake_server import FakeServer, reply

PEER = """
import sys, pdfplumber
with pdfplumber.open(sys.argv[1]) as document:
    for page in document.pages:
        assert page.extract_text()
        page.close()
"""
FROM_FILE = "import sys; from structgen import Document; assert Document.from_file(sys.argv[1]).text"
WORDS = ["the", "parties", "agree", "that", "each", "notice", "shall", "be", "given", "in", "writing", "within", "days"]


def write_files(folder, pages):
    """A PDF with 45 lines of 14 words a page, and one of as many scans, no two alike."""
    from PIL import Image, ImageDraw

    from tests.client.files.making import pdf

    draw = random.Random(0)
    texts = ["\n".join(" ".join(draw.choices(WORDS, k=14)) for _ in range(45)) for _ in range(pages)]
    (folder / "text.pdf").write_bytes(pdf(*texts))
    scans = [Image.new("1", (1240, 1754), 1) for _ in texts]
    for scan, text in zip(scans, texts, strict=True):
        ImageDraw.Draw(scan).multiline_text((100, 100), text[:400], font_size=24)
    scans[0].save(folder / "scan.pdf", save_all=True, append_images=scans[1:], resolution=150)


def main():
    first = {}
    server = FakeServer(lambda body: reply({"echo": "days"}), context=4096, keep_requests=False)
    for pages in sys.argv[1:] or ("20", "200"):
        with server.serving() as url, tempfile.TemporaryDirectory() as folder:
            # In another process, since a child's peak counts this one's memory too.
            subprocess.run([sys.executable, "-m", __spec__.name, "--write", folder, pages], check=True)
            command, text = Command(Path(folder), url), str(Path(folder, "text.pdf"))
            extract = ["-m", "structgen.cli.main", "extract"]
            runs = {
                "pdfplumber": ["-c", PEER, text],
                "Document.from_file": ["-c", FROM_FILE, text],
                "structgen extract": [*extract, *command.arguments("--overwrite", source="text.pdf")],
                "structgen extract, scans": [*extract, *command.arguments("--overwrite", source="scan.pdf")],
            }
            figures = {name: measure(arguments) for name, arguments in runs.items()}
        for name, (peak_mb, cpu_s) in figures.items():
            first_mb, first_s = first.setdefault(name, (peak_mb, cpu_s))
            peer_mb, peer_s = figures["pdfplumber"]
            print(
                f"{name}, {pages} pages: {cpu_s:.2f} s ({cpu_s / first_s:.1f}x the first, {cpu_s / peer_s:.2f}x the "
                f"peer), {peak_mb:.0f} MB ({peak_mb / first_mb:.2f}x the first, {peak_mb / peer_mb:.2f}x the peer)"
            )


if __name__ == "__main__":
    write_files(Path(sys.argv[2]), int(sys.argv[3])) if sys.argv[1:2] == ["--write"] else main()
