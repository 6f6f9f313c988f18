"""Writes replies that may be large: in a thread, and with few Python objects alive at once."""

import json
from collections.abc import Callable, Iterable, Mapping

from pydantic_core import to_json
from starlette.responses import Response

from tokenmill.frontend.events import (
    Event,
    Logprobs,
    PromptLogprobs,
    ScoredToken,
    Text,
    TokenRows,
    Vectors,
)
from tokenmill.system.offload import offload_if_large

_BYTES_A_LOGPROB = 80
_BYTES_A_NUMBER = 20


def reply_size(events: Iterable[Event]) -> int:
    """About how many bytes of JSON the events become."""
    size = 0
    for event in events:
        match event:
            case Text():
                size += len(event.text)
            case Logprobs() | PromptLogprobs() if event.tokens:
                size += len(event.tokens) * event.tokens[-1].entries * _BYTES_A_LOGPROB
            case Vectors():
                size += event.rows.size * _BYTES_A_NUMBER
            case TokenRows():
                size += sum(rows.size for rows in event.rows) * _BYTES_A_NUMBER
    return size


async def write_reply(
    size: int, make: Callable[[], object], headers: Mapping[str, str] | None = None
) -> Response:
    """`make` gives what `lazy_json` takes."""
    content = await offload_if_large(size, lambda: lazy_json(make()))
    return Response(content, headers=headers, media_type="application/json")


def lazy_json(content: object, is_ascii: bool = False) -> bytes:
    """Takes models, and generators for long lists. Other threads run between their items."""
    return to_json(content, inf_nan_mode="null", ensure_ascii=is_ascii)


def ascii_json(content: object) -> str:
    """Takes `ScoredToken`s too, and any text that a model may have written into JSON."""
    return json.dumps(content, default=ScoredToken.as_json)
