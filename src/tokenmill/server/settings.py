"""How the server behaves, apart from its engine."""

import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.contracts.errors import ConfigError

MIN_PROMPT_TOKENS = 512
DEFAULT_KEY_NAME = "default"
ADMIN_KEY_NAME = "admin"
NO_KEY_NAME = "none"

_KEY_NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)
_SHAREABLE = ("prefix-cache", "responses")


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
    api_keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By name. They are accepted beside `api_key`."""
    allow_no_key: bool = False
    """Whether it may listen beyond loopback without an API key."""
    share: Sequence[str] = ()
    """What all callers have in common, of "prefix-cache" and "responses"."""

    def __post_init__(self) -> None:
        for name in ("api_key", "admin_key"):
            if (key := getattr(self, name)) is not None and not key.strip():
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"{flag} is empty. Give a key, or leave the flag out.")
            setattr(self, name, key and key.strip())
        if self.admin_key in self.named_keys.values():
            raise ConfigError("--admin-key must differ from every API key.")
        if not (self.named_keys or self.allow_no_key or _is_loopback(self.host)):
            raise ConfigError(
                f"With no API key, anyone who reaches {self.host!r} could use the server. Set "
                "TOKENMILL_API_KEY or TOKENMILL_API_KEYS, or give --allow-no-key if that is meant."
            )
        for what in self.share:
            if what not in _SHAREABLE:
                raise ConfigError(f"--share takes {' and '.join(_SHAREABLE)}, not {what!r}.")
        self.allow_origins = [origin.rstrip("/") for origin in self.allow_origins]

    @property
    def named_keys(self) -> dict[str, str]:
        """Every API key. Clients read TOKENMILL_API_KEY too, so it may repeat a named one."""
        if self.api_key is None or self.api_key in self.api_keys.values():
            return dict(self.api_keys)
        return {DEFAULT_KEY_NAME: self.api_key, **self.api_keys}

    @property
    def peer_key(self) -> str | None:
        """What it sends to its prefill server."""
        return self.api_key or next(iter(self.api_keys.values()), None)


def read_api_keys(text: str) -> dict[str, str]:
    """Any part of a malformed entry may be a key, so its error gives only its position."""
    keys: dict[str, str] = {}
    for number, entry in enumerate(text.replace(",", " ").split(), 1):
        name, _, key = entry.partition("=")
        where = f"Entry {number} of --api-keys or TOKENMILL_API_KEYS"
        # A key in base64 without a name would otherwise pass for a name, with "=" as its key.
        if not _KEY_NAME.fullmatch(name) or not key.strip("="):
            raise ConfigError(
                f"{where} must be NAME=KEY. A name has up to 64 letters, digits and _.@- signs."
            )
        if name in (DEFAULT_KEY_NAME, ADMIN_KEY_NAME, NO_KEY_NAME):
            raise ConfigError(f"{where} has the reserved name {name}.")
        if name in keys or key in keys.values():
            raise ConfigError(f"{where} repeats an earlier name or key.")
        keys[name] = key
    return keys


def api_keys_from_environment() -> dict[str, Any]:
    """As fields of ServerSettings."""
    return {
        "api_key": os.environ.get("TOKENMILL_API_KEY") or None,
        "api_keys": read_api_keys(os.environ.get("TOKENMILL_API_KEYS", "")),
    }


def ingress_settings(fields: Mapping[str, Any]) -> ServerSettings:
    """Checks the settings of a cluster's ingress, which also hold its number of replicas."""
    return ServerSettings(**{name: value for name, value in fields.items() if name != "replicas"})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
