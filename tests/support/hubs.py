"""A hub on loopback, which serves ranges and can break off, for the real huggingface_hub."""

import contextlib
import functools
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfFileSystem, constants, hf_api

_FILE = re.compile(r"/(?P<repository>[^/]+/[^/]+)/resolve/[^/]+/(?P<name>.+)")
_API = re.compile(r"/api/models/(?P<repository>[^/]+/[^/]+)(/(?P<route>[^/]+))?.*")


@functools.lru_cache(16)
def _sha256(content):
    return hashlib.sha256(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        """The content of each repository's files, by their names."""
        self.sent = []
        """The name, first byte and length of each part of a file that was sent."""
        self.most_bytes = None
        """The connection breaks after so many bytes of an answer."""
        self.has_ranges = True
        self.on_range = lambda start: None
        self.tamper = lambda content: content

    def add_folder(self, repository, folder):
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.repositories[repository] = files

    def bytes_sent(self, suffix):
        return sum(length for name, _, length in self.sent if name.endswith(suffix))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        files = self.server.repositories.get(match["repository"]) if match else None
        if files is None:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            return
        commit = hashlib.sha1(str(hash(tuple(files.items()))).encode()).hexdigest()
        if match.re is _FILE:
            self.send_file(match["name"], files, commit)
            return
        listing = [
            {"type": "file", "path": name, "size": len(content), "oid": "0" * 40}
            for name, content in files.items()
        ]
        info = {"id": match["repository"], "sha": commit}
        self.answer(200, json.dumps(listing if match["route"] == "tree" else info).encode(), {})

    do_HEAD = do_POST = do_GET

    def send_file(self, name, files, commit):
        if name not in files:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return
        hub, status, start = self.server, 200, 0
        headers = {"ETag": f'"{_sha256(files[name])}"', "X-Repo-Commit": commit}
        body = hub.tamper(files[name]) if name.endswith(".gguf") else files[name]
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and hub.has_ranges:
            status, start, size = 206, int(asked[1]), len(body)
            hub.on_range(start)
            body = body[start : int(asked[2] or size) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        if self.command == "GET":
            hub.sent.append((name, start, len(body[: hub.most_bytes])))
        self.answer(status, body, headers, hub.most_bytes)

    def answer(self, status, body, headers, most_bytes=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[:most_bytes])

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def local_hub(cache, monkeypatch):
    """Points this process and its children at a new hub, with `cache` as the hub's cache."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), f"A test has looked for {host}."
        return resolve(host, *arguments, **options)

    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
