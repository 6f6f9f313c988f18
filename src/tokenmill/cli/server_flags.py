"""The flags of a server, alone or in front of a cluster."""

import json
from typing import Annotated, Any

from typer import Option

from tokenmill.contracts.errors import ConfigError


def listed(help: str) -> Any:
    return Option(metavar="LIST", help=f"{help} As JSON, or separated by commas.")


Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")]
ApiKey = Annotated[
    str | None, Option(envvar="TOKENMILL_API_KEY", help="Guards all but /health and the page.")
]
ApiKeys = Annotated[
    str | None,
    Option(envvar="TOKENMILL_API_KEYS", metavar="NAME=KEY,...", help="A key for each caller."),
]
AllowNoKey = Annotated[
    bool, Option("--allow-no-key", help="Listen beyond loopback even with no API key.")
]
Share = Annotated[str | None, listed("What all callers share: prefix-cache, responses.")]
AdminKey = Annotated[
    str | None, Option(envvar="TOKENMILL_ADMIN_KEY", help="Opens the routes that manage models.")
]
MaxQueue = Annotated[int, Option(min=0, help="Requests that may wait; more get 429.")]
DrainSeconds = Annotated[float, Option(min=0, help="How long requests may go on after SIGTERM.")]
KeepAliveSeconds = Annotated[float, Option(min=0.01, help="The longest silence in a stream.")]
AllowHosts = Annotated[str, listed("Further names by which clients reach the server.")]
AllowOrigins = Annotated[str, listed("Web origins that may call it.")]
KvTransferAddress = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Receive KV pages here, and serve /microserving."),
]
PrefillUrl = Annotated[
    str | None, Option(metavar="URL", help="The server that computes this one's long prompts.")
]
MinPromptTokens = Annotated[
    int | None,
    Option(
        min=1, help="With fewer uncached tokens, a prompt stays on the decoder. By default, 512."
    ),
]


def read_list(text: str, flag: str) -> list[str]:
    if not text.lstrip().startswith("["):
        return [part.strip() for part in text.split(",") if part.strip()]
    try:
        values: list[str] = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{flag} is not valid JSON: {error}.") from None
    if not all(isinstance(value, str) for value in values):
        raise ConfigError(f"{flag} must be a list of strings.")
    return values
