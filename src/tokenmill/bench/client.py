"""Times one streamed request."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from tokenmill.contracts.errors import ConfigError

_JSON = {"Content-Type": "application/json"}
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class Outcome:
    start: float = field(default_factory=time.perf_counter)
    end: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """When each chunk with text came."""
    usage: dict[str, Any] | None = None
    is_finished: bool = False
    error: str | None = None


def open_client(url: str, api_key: str | None, timeout: float) -> httpx.AsyncClient:
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"{url!r} is not a URL such as http://127.0.0.1:8000.")
    try:
        return httpx.AsyncClient(
            base_url=url.rstrip("/").removesuffix("/v1") + "/v1",
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=False,  # A proxy would be timed along with the server.
        )
    except httpx.InvalidURL as error:
        raise ConfigError(f"{url!r} is not a valid URL: {error}.") from None


async def first_model(client: httpx.AsyncClient) -> str:
    try:
        response = await client.get("models")
        if response.is_error:
            raise ValueError(_describe(response))
        return str(response.json()["data"][0]["id"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"{client.base_url}models names no model ({str(error) or type(error).__name__}). "
            "Check the URL and --api-key, or give --model."
        ) from None


async def time_request(client: httpx.AsyncClient, path: str, body: dict[str, Any]) -> Outcome:
    outcome = Outcome()
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    content = json.dumps(body | streaming)  # httpx's own encoding fails on half a surrogate pair.
    try:
        async with client.stream("POST", path, content=content, headers=_JSON) as response:
            if response.status_code != 200:
                await response.aread()
                raise ValueError(_describe(response))
            async for line in response.aiter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    _take_chunk(outcome, json.loads(data))
        if not outcome.is_finished:
            raise ValueError("The stream ended without a finish reason.")
    except (httpx.HTTPError, ValueError, AttributeError, TypeError) as error:
        outcome.error = str(error) or type(error).__name__
    outcome.end = time.perf_counter()
    return outcome


def _take_chunk(outcome: Outcome, chunk: dict[str, Any]) -> None:
    if error := chunk.get("error"):
        raise ValueError(error.get("message") if isinstance(error, dict) else error)
    outcome.usage = chunk.get("usage") or outcome.usage
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        if choice.get("text") or any(map(delta.get, _TEXT_FIELDS)):
            outcome.arrivals.append(time.perf_counter())
        outcome.is_finished |= bool(choice.get("finish_reason"))


def _describe(response: httpx.Response) -> str:
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = response.text[:200]
    return f"{response.status_code} {message}"
