"""HTTP/1.1 that declines an upgrade and still reads the request's body.

Java's HttpClient offers `Upgrade: h2c` with each request. httptools takes all that follows such a
head for the new protocol, so uvicorn would lose the body.
"""

import contextlib
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class HttpProtocol(HttpToolsProtocol):
    """Skips a head that offers an upgrade. Its parser then reads it again, without the offer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parser = _Parser(self)
        self.plain_head: bytes | None = None

    def on_headers_complete(self) -> None:
        parser, method = self.parser, self.parser.get_method()
        if not parser.should_upgrade() or method == b"CONNECT":
            super().on_headers_complete()
            return
        start = b"%s %s HTTP/%s" % (method, self.url, parser.get_http_version().encode())
        fields = [b"%s: %s" % field for field in self.headers if field[0] != b"upgrade"]
        self.plain_head = b"\r\n".join([start, *fields, b"", b""])

    def on_message_complete(self) -> None:
        if self.plain_head is None:
            super().on_message_complete()


class _Parser(httptools.HttpRequestParser):
    def __init__(self, protocol: HttpProtocol) -> None:
        self._protocol = protocol
        self._reset()

    def feed_data(self, data: Any) -> None:
        while True:
            try:
                return super().feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                head, self._protocol.plain_head = self._protocol.plain_head, None
                if head is None:
                    raise
                data = head + data[upgrade.args[0] :]
                self._reset()  # After `Connection: close` it would read nothing more.

    def _reset(self) -> None:
        super().__init__(self._protocol)
        with contextlib.suppress(AttributeError):  # As uvicorn does, from httptools 0.6.3 on.
            self.set_dangerous_leniencies(lenient_data_after_close=True)
