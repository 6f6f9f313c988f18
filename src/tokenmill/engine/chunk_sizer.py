"""Sizes prefill chunks by time, so that a long prompt holds up no stream and no abort."""

_SECONDS_BESIDE_STREAMS = 0.15
_SECONDS_ALONE = 1.0
# Below this a step is bound by reading the weights, so a smaller one would be no quicker.
_SMALLEST_CHUNK = 8
_FIRST_CHUNK = 64


def step_seconds(others_stream: bool) -> float:
    return _SECONDS_BESIDE_STREAMS if others_stream else _SECONDS_ALONE


class ChunkSizer:
    def __init__(self) -> None:
        # Attention makes a token dearer the later it comes, so only the last step counts.
        self._seconds_per_token: float | None = None

    def chunk_tokens(self, others_stream: bool) -> int:
        if self._seconds_per_token is None:
            return _FIRST_CHUNK
        return max(_SMALLEST_CHUNK, int(step_seconds(others_stream) / self._seconds_per_token))

    def observe(self, rows: int, seconds: float) -> None:
        if rows >= _SMALLEST_CHUNK:
            self._seconds_per_token = max(seconds, 1e-6) / rows
