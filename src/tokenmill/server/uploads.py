"""Reads a multipart upload as it arrives, and writes its file straight to the disk."""

import asyncio
from collections.abc import Callable
from typing import IO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.errors import ApiError
from tokenmill.server.middleware.request_log import note

MAX_FILE_BYTES = 200 * 2**20
_MOST_OTHER_BYTES = 2**16
_LONGEST_NAME = 255


class Upload:
    """The form's part `file` goes to `content`, and its other parts to `fields`."""

    def __init__(
        self, content: IO[bytes], charge: Callable[[int], None] = lambda size: None
    ) -> None:
        """`charge` is told the size of each piece of the file, and may refuse it."""
        self.fields: list[tuple[str, bytearray]] = []
        self.filename: str | None = None
        self.size = 0
        self._charge = charge
        self._content = content
        self._header_name = self._header_value = b""
        self._part = ""
        self._has_ended = False

    async def receive(self, request: Request) -> None:
        kind, parameters = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
            raise BadRequestError("The body must be multipart/form-data, with a part named file.")
        if int(request.headers.get("content-length", 0)) > MAX_FILE_BYTES + _MOST_OTHER_BYTES:
            raise _too_large()
        try:
            await self._parse(request, parameters[b"boundary"])
        except ClientDisconnect:
            note(request, finish="client_left")
            raise ApiError(400, "The upload was broken off.") from None
        except FormParserError:
            raise BadRequestError("The body is not valid multipart/form-data.") from None
        if not self._has_ended:
            raise BadRequestError("The form ends before its last boundary.")

    async def _parse(self, request: Request, boundary: bytes) -> None:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_data,
                "on_part_end": self._on_part_end,
                "on_end": self._on_end,
            },
        )
        received = 0
        async for piece in request.stream():
            await asyncio.to_thread(parser.write, piece)
            received += len(piece)
            if received - self.size > _MOST_OTHER_BYTES:
                raise BadRequestError(f"The form has over {_MOST_OTHER_BYTES} bytes beside file.")

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            _, parameters = parse_options_header(self._header_value)
            self._part = parameters.get(b"name", b"").decode(errors="replace")
            if self._part == "file":
                if self.filename is not None:
                    raise BadRequestError("The form may have only one file.", "file")
                name = parameters.get(b"filename", b"upload").decode(errors="replace")
                self.filename = name[-_LONGEST_NAME:]
            else:
                self.fields.append((self._part, bytearray()))
        self._header_name = self._header_value = b""

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._part != "file":
            if self._part:
                self.fields[-1][1].extend(data[start:end])
            return
        self.size += end - start
        if self.size > MAX_FILE_BYTES:
            raise _too_large()
        self._charge(end - start)
        self._content.write(data[start:end])

    def _on_part_end(self) -> None:
        self._part = ""

    def _on_end(self) -> None:
        self._has_ended = True


def _too_large() -> ApiError:
    return ApiError(413, f"The file is over the limit of {MAX_FILE_BYTES} bytes.", param="file")
