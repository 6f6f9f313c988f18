"""Who a request is from, which decides whose cached prompts and stored responses it reaches."""

import hashlib
import json
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import Scope

ON_BEHALF_HEADER = "x-tokenmill-caller"
"""The header in which a router names its own caller.

It only subdivides the sender's cache and responses, so it needs no trust.
"""
CALLER = "tokenmill.caller"
"""The key of the `Caller` in a request's ASGI scope."""
OWNER = "tokenmill.owner"
"""The key in the scope of a request that came by the Unix socket, and so from the server's user."""


@dataclass(frozen=True)
class Caller:
    key_name: str | None
    identity: str
    """A digest of the key or the address. A key's name could recur on servers that share a tier."""


def identify(scope: Scope, key_name: str | None, key: str | None) -> Caller:
    address, _ = scope.get("client") or (None, None)
    parts = [key, address if key is None else None, Headers(scope=scope).get(ON_BEHALF_HEADER)]
    return Caller(key_name, hashlib.sha256(json.dumps(parts).encode()).hexdigest())


def is_owner(scope: Scope) -> bool:
    return OWNER in scope


def caller_of(request: HTTPConnection) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller
