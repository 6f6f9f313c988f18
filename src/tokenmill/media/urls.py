"""Reads the bytes of an image from a data URL, or from an allowed host."""

import base64
import re
import time
from collections.abc import Collection
from urllib.parse import unquote, unquote_to_bytes

import httpx

MAX_IMAGE_BYTES = 20 * 2**20
_FETCH_SECONDS = 15
_MOST_REDIRECTS = 5


class ImageError(ValueError):
    """An image that cannot be used. The message continues the image's name: "is damaged"."""


def read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    if url[:5].lower() == "data:":
        data = _decode(url)
        _check_size(len(data))
        return data
    try:
        return _fetch(httpx.URL(url), [host.lower() for host in allowed_hosts])
    except httpx.InvalidURL:
        raise ImageError("is not a URL") from None
    except (httpx.HTTPError, UnicodeError) as error:
        raise ImageError(f"cannot be fetched ({type(error).__name__})") from None


def _decode(url: str) -> bytes:
    header, has_comma, payload = url.partition(",")
    try:
        if has_comma and not header.lower().endswith(";base64"):
            return unquote_to_bytes(payload)
        letters = re.sub(r"[\s=]", "", unquote(payload))
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise ImageError("is not valid base64") from None


def _fetch(url: httpx.URL, allowed_hosts: Collection[str]) -> bytes:
    deadline = time.monotonic() + _FETCH_SECONDS
    # Redirects are followed by hand, since each must stay among the allowed hosts.
    for _ in range(_MOST_REDIRECTS + 1):
        _require_allowed(url, allowed_hosts)
        # A compressed body could grow far past the limit within one chunk.
        with httpx.stream(
            "GET", url, headers={"Accept-Encoding": "identity"}, timeout=_FETCH_SECONDS
        ) as response:
            if response.next_request is None:
                return _read_body(response, deadline)
            url = response.next_request.url
    raise ImageError("is redirected too often")


def _require_allowed(url: httpx.URL, allowed_hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https"):
        raise ImageError("must be a data, http or https URL")
    if url.port is not None and not 0 < url.port < 2**16:
        raise ImageError("has a port outside 1 to 65535")
    if not any(name in allowed_hosts for name in ("*", url.host, url.netloc.decode())):
        raise ImageError(
            f"is on the host {url.host!r}, which is not among the allowed media hosts. "
            "Send a data URL, or allow the host"
        )


def _read_body(response: httpx.Response, deadline: float) -> bytes:
    if not response.is_success:
        raise ImageError(f"cannot be fetched (status {response.status_code})")
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        _check_size(len(body))
        if time.monotonic() > deadline:
            raise ImageError(f"did not arrive within {_FETCH_SECONDS} seconds")
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageError(f"is over the limit of {MAX_IMAGE_BYTES} bytes")
