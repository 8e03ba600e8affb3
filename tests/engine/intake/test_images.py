"""Images come as base64, and from files and URLs only where the operator allows it."""

import base64
import http.server
import io
import threading

import PIL.Image
import pytest

from structgen.engine.config import EngineConfig
from structgen.engine.intake.images import read_image


def picture(kind="PNG"):
    file = io.BytesIO()
    PIL.Image.effect_noise((40, 30), 50).save(file, kind)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.fixture(scope="module")
def host():
    """A loopback server of one picture, and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/target")
            self.end_headers()
            self.wfile.write(picture())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.parametrize(
    "source",
    [encoded(picture("JPEG")), base64.encodebytes(picture()).decode(), "data:image/png;base64," + encoded(picture())],
    ids=["jpeg", "wrapped", "data-url"],
)
def test_base64(source):
    assert read_image(source, EngineConfig()).size == (40, 30)


@pytest.mark.parametrize(
    ("source", "limits", "cause"),
    [
        (encoded(picture()), {"max_image_bytes": 100}, "--max-image-bytes"),
        (encoded(picture()), {"max_image_pixels": 1199}, "--max-image-pixels"),
        (encoded(picture()[:200]), {}, "damaged"),
        (encoded(picture("PPM")), {}, "not an image in one of the formats"),
        ("data:image/png;base64,é!", {}, "not valid base64"),
    ],
    ids=range(5),
)
def test_refusal(source, limits, cause):
    with pytest.raises(ValueError, match=cause):
        read_image(source, EngineConfig(**limits))


def test_files_only_inside_the_allowed_folder(tmp_path):
    folder, outside = tmp_path / "media", tmp_path / "media-private.png"
    folder.mkdir()
    for path in (folder / "a scan.png", outside):
        path.write_bytes(picture())
    (folder / "link.png").symlink_to(outside)
    config = EngineConfig(allowed_media_dir=str(folder))
    for source in ("a scan.png", str(folder / "a scan.png"), (folder / "a scan.png").as_uri()):
        assert read_image(source, config).size == (40, 30)
        with pytest.raises(ValueError, match="files are not opened"):
            read_image(source, EngineConfig())
    for source in (str(outside), "../media-private.png", "link.png", "missing.png", "nul\0.png", "."):
        with pytest.raises(ValueError, match="inside --allowed-media-dir"):
            read_image(source, config)


def test_urls_only_on_allowed_hosts_and_with_no_redirect(host):
    name, asked = host
    for hosts in ([], ["127.0.0.1"]):
        with pytest.raises(ValueError, match="--allowed-media-hosts"):
            read_image(f"http://{name}/refused", EngineConfig(allowed_media_hosts=hosts))
    config = EngineConfig(allowed_media_hosts=[name])
    assert read_image(f"http://{name}/scan", config).size == (40, 30)
    with pytest.raises(ValueError, match="answered 302"):
        read_image(f"http://{name}/moved", config)
    assert asked == ["/scan", "/moved"]
