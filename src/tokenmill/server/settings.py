"""How the server behaves, apart from its engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.contracts.errors import ConfigError

MIN_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class TransferSettings:
    """Makes a server a prefill worker and a decoder."""

    host: str
    port: int
    """It receives KV pages at this address."""
    secret: str = field(repr=False)
    prefill_url: str | None = None
    """The server that computes this one's long prompts."""
    prefill_key: str | None = field(default=None, repr=False)
    min_prompt_tokens: int = MIN_PROMPT_TOKENS
    decoder_share: float = 0.0


@dataclass
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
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
    transfer: TransferSettings | None = None

    def __post_init__(self) -> None:
        for name in ("api_key", "admin_key"):
            if (key := getattr(self, name)) is not None and not key.strip():
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"{flag} is empty. Give a key, or leave the flag out.")
            setattr(self, name, key and key.strip())
        if self.admin_key is not None and self.admin_key == self.api_key:
            raise ConfigError("--admin-key must differ from --api-key.")
        self.allow_origins = [origin.rstrip("/") for origin in self.allow_origins]
