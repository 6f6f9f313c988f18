"""How the server behaves, apart from its engine."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from tokenmill.config.option import Option, options_of, size_option, validate
from tokenmill.contracts.errors import ConfigError
from tokenmill.system import variables

MIN_PROMPT_TOKENS = 512
DEFAULT_KEY_NAME = "default"
ADMIN_KEY_NAME = "admin"
NO_KEY_NAME = "none"

_KEY_NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)


@dataclass(frozen=True)
class TransferSettings:
    """Makes a server a prefill worker and a decoder."""

    host: str
    port: int
    """With `host`, the address at which the server receives KV pages."""
    secret: str = field(repr=False)
    prefill_url: str | None = None
    """The server that computes this one's long prompts."""
    prefill_key: str | None = field(default=None, repr=False)
    min_prompt_tokens: int = MIN_PROMPT_TOKENS
    decoder_share: float = 0.0
    """The fraction at the end of a prompt that the decoder computes itself."""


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


@dataclass
class ServerSettings:
    """The options of an HTTP server, alone or in front of a cluster."""

    host: Annotated[str, Option("The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, Option("The port to listen on. 0 takes any free port.", ge=0, le=65535)
    ] = 8000
    api_key: Annotated[
        str | None,
        Option(
            "Require this key on every route except /health and the web page's files.",
            envvar=variables.API_KEY.name,
        ),
    ] = field(default=None, repr=False)
    api_keys: Annotated[
        Mapping[str, str],
        Option(
            "A named key for each caller. These keys are accepted in addition to --api-key.",
            metavar="NAME=KEY,...",
            envvar=variables.API_KEYS.name,
            parse=read_api_keys,
        ),
    ] = field(default_factory=dict, repr=False)
    allow_no_key: Annotated[
        bool,
        Option(
            "Allow a --host other than loopback even if no API key is set.",
            flags=("--allow-no-key/--require-key",),
        ),
    ] = False
    share: Annotated[
        Sequence[Literal["prefix-cache", "responses"]],
        Option(
            "What callers with different keys or addresses share: prefix-cache, responses or both."
        ),
    ] = ()
    admin_key: Annotated[
        str | None,
        Option(
            "Turn on the admin routes, which manage models, and require this key for them.",
            envvar=variables.ADMIN_KEY.name,
        ),
    ] = field(default=None, repr=False)
    max_queue: Annotated[
        int,
        Option(
            "How many requests may wait while the batch is full. Further requests get HTTP 429.",
            ge=0,
        ),
    ] = 256
    batch_dir: Annotated[
        str | None,
        Option(
            "The folder for uploaded files and batch jobs. By default, batch/server in the "
            "data folder.",
            metavar="DIR",
        ),
    ] = None
    batch_storage: Annotated[
        int | str, size_option("The disk space for each key's files and batch jobs.")
    ] = "10GB"
    drain_seconds: Annotated[
        float, Option("How many seconds running requests may continue after SIGTERM.", ge=0)
    ] = 25
    keep_alive_seconds: Annotated[
        float,
        Option("Send a keep-alive when a stream has been silent for this many seconds.", ge=0.01),
    ] = 10
    client_timeout_seconds: Annotated[
        float,
        Option(
            "Disconnect a client that stalls for this many seconds while it sends a request "
            "or reads a reply.",
            ge=1,
        ),
    ] = 60
    allow_hosts: Annotated[
        Sequence[str], Option("Additional names that the server accepts in the Host header.")
    ] = ()
    allow_origins: Annotated[
        Sequence[str], Option("The web origins that may call the server (CORS).")
    ] = ()
    allow_local_origins: Annotated[
        bool,
        Option(
            "Accept calls from web pages on localhost and from desktop apps. "
            "--allow-credentials turns this off.",
            flags=("--allow-local-origins/--no-local-origins",),
        ),
    ] = True
    allow_methods: Annotated[
        Sequence[str], Option("The HTTP methods that the allowed origins may use.")
    ] = ("*",)
    allow_headers: Annotated[
        Sequence[str], Option("The headers that the allowed origins may send.")
    ] = ("*",)
    allow_credentials: Annotated[
        bool, Option("Let the allowed origins send credentials, such as cookies.")
    ] = False
    enable_tracing: Annotated[
        bool, Option("Record the events of recent requests, and serve /debug/dump_event_trace.")
    ] = False
    enable_debug: Annotated[
        bool,
        Option(
            "Serve /debug/dump_engine_metrics and /debug/reset_engine, and add timings to "
            "each reply's usage."
        ),
    ] = False
    transfer: TransferSettings | None = None

    def __post_init__(self) -> None:
        for name in ("api_key", "admin_key"):
            if (key := getattr(self, name)) is not None and not key.strip():
                flag = options_of(ServerSettings)[name].flag
                raise ConfigError(f"{flag} is empty. Give a key, or leave the flag out.")
            setattr(self, name, key and key.strip())
        if self.admin_key in self.named_keys.values():
            raise ConfigError("--admin-key must differ from every API key.")
        if not (self.named_keys or self.allow_no_key or is_loopback(self.host)):
            raise ConfigError(
                f"With no API key, anyone who reaches {self.host!r} could use the server. Set "
                "TOKENMILL_API_KEY or TOKENMILL_API_KEYS, or give --allow-no-key if that is meant."
            )
        self.allow_origins = [origin.rstrip("/") for origin in self.allow_origins]

    @property
    def named_keys(self) -> dict[str, str]:
        """Every API key. Clients read TOKENMILL_API_KEY too, so it may repeat a named one."""
        if self.api_key is None or self.api_key in self.api_keys.values():
            return dict(self.api_keys)
        return {DEFAULT_KEY_NAME: self.api_key, **self.api_keys}

    @property
    def trusts_local_origins(self) -> bool:
        """Where a browser's cookies open the server, only the origins in the list may call."""
        return self.allow_local_origins and not self.allow_credentials

    @property
    def peer_key(self) -> str | None:
        """The key that this server sends to its prefill server."""
        return self.api_key or next(iter(self.api_keys.values()), None)


def ingress_settings(fields: Mapping[str, Any]) -> ServerSettings:
    """Checks the settings of a cluster's ingress, which also hold its number of replicas."""
    options = {name: value for name, value in fields.items() if name != "replicas"}
    return ServerSettings(**validate(ServerSettings, options))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
