"""A decoder's signed invitation. A prefill worker connects only to an address that is in one."""

import base64
import hmac
import json
from dataclasses import astuple, dataclass

from typing_extensions import Self

from tokenmill.contracts.errors import TransferError


@dataclass(frozen=True)
class TransferTicket:
    host: str
    port: int
    transfer_id: str
    begin: int
    """How many of the prompt's tokens the decoder has cached."""
    end: int
    """The decoder wants the state after this many."""
    prompt_digest: str

    def signed(self, secret: str) -> str:
        body = base64.urlsafe_b64encode(json.dumps(astuple(self)).encode())
        return (body + b"." + _signature(body, secret)).decode()

    @classmethod
    def verified(cls, text: str, secret: str) -> Self:
        body, _, signature = text.encode(errors="replace").partition(b".")
        if not hmac.compare_digest(signature, _signature(body, secret)):
            raise TransferError("The ticket is not signed with this worker's transfer secret.")
        return cls(*json.loads(base64.urlsafe_b64decode(body)))


def _signature(body: bytes, secret: str) -> bytes:
    return hmac.digest(secret.encode(), b"ticket" + body, "sha256").hex().encode()
