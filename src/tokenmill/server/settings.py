"""How the server behaves, apart from its engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_hosts: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    allow_methods: Sequence[str] = ("*",)
    allow_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    max_queue: int = 256
    """Requests that may wait, beyond those that fill the batch."""
    drain_seconds: float = 25.0
    keep_alive_seconds: float = 10.0
    enable_tracing: bool = False
    enable_debug: bool = False
