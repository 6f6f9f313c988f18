"""Serves a folder on loopback as a plain static host does, for pages that run a packaged model."""

import contextlib
import mimetypes
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

_ISOLATION = {
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
}
_BLANK_PAGE = b"<!doctype html><title>Blank</title>"


class StaticHost(ThreadingHTTPServer):
    def __init__(self, folder: Path, isolates: bool) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.extra_headers = _ISOLATION if isolates else {}
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.requests: list[tuple[str, int]] = []
        """Each file's name, and the first byte that was asked for."""
        self.breaks_after: dict[str, int] = {}
        """For these files, the connection breaks after so many bytes of each response."""
        self.is_reachable = True

    def content_of(self, name: str) -> bytes | None:
        path = self.folder / name
        if name == "blank.html":
            return _BLANK_PAGE
        return path.read_bytes() if ".." not in name and path.is_file() else None


class _Handler(BaseHTTPRequestHandler):
    server: StaticHost

    def do_GET(self) -> None:
        host = self.server
        if not host.is_reachable:
            return
        path = urlsplit(self.path).path
        name = (path + "index.html" if path.endswith("/") else path).lstrip("/")
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))
        host.requests.append((name, start))
        if (content := host.content_of(name)) is None:
            self.send_error(404)
            return
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        headers = {"Content-Type": kind, "Content-Length": str(len(content) - start)}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.send_response(206 if start else 200)
        for header, value in (headers | host.extra_headers).items():
            self.send_header(header, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(content[start:][: host.breaks_after.get(name)])
        if name in host.breaks_after:
            time.sleep(0.3)  # At a break, a browser drops what the page has not read yet.

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def serving(folder: Path, isolates: bool = False) -> Iterator[StaticHost]:
    """With `isolates`, it sends the headers that allow a page to use threads."""
    with StaticHost(folder, isolates) as host:
        threading.Thread(target=host.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()
