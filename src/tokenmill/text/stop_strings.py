"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable


def unfinished_match(text: str, markers: Iterable[str]) -> int:
    """Where the longest ending of `text` starts that more text could make into a marker."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start != -1 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start != -1:
            earliest = start
    return earliest


class StopStrings:
    """Cuts a stream of text before the first stop string to be complete, however it is split."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str) -> str:
        """Return the text that is now certain to come before any match."""
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop)) != -1
        ]
        if matches:
            _, start, self.matched = min(matches)
            self._held = ""
            return text[:start]
        safe = unfinished_match(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
