"""The events of recent requests, in Chrome's trace format."""

from collections import OrderedDict
from typing import Any

_KEPT_REQUESTS = 256


class Traces:
    def __init__(self) -> None:
        self._spans: OrderedDict[str, list[tuple[str, float, float, int, int]]] = OrderedDict()

    def record(
        self, request_id: str, name: str, start: float, end: float, choice: int, tokens: int
    ) -> None:
        self._spans.setdefault(request_id, []).append((name, start, end, choice, tokens))
        self._spans.move_to_end(request_id)
        if len(self._spans) > _KEPT_REQUESTS:
            self._spans.popitem(last=False)

    def events(self, request_id: str | None = None) -> list[dict[str, Any]]:
        """One request's events, or all. Any thread may ask."""
        return [
            {
                "name": name,
                "ph": "X",
                "ts": round(start * 1e6),
                "dur": round((end - start) * 1e6),
                "pid": "tokenmill",
                "tid": f"{owner} choice {choice}",
                "args": {"tokens": tokens},
            }
            for owner, spans in self._spans.copy().items()
            if request_id in (None, owner)
            for name, start, end, choice, tokens in spans.copy()
        ]
