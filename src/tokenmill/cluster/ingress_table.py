"""What the replicas of the ingress know of each other. The shared actor holds one table."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from tokenmill.cluster.prefixes import Placement

# A replica that is silent for this long counts as gone, and so do its requests.
_SECONDS_TO_EXPIRE = 10
_MOST_UNREAD_PLACEMENTS = 10_000


@dataclass
class IngressReport:
    """The state of one ingress replica."""

    asked_port: int = 0
    port: int = 0
    """The port that the replica listens on. It differs from `asked_port` where that is 0."""
    url: str | None = None
    in_progress: int = 0
    refused: int = 0
    tokens: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Token counts, by the name of an API key and the kind of token."""
    open_requests: Counter[str] = field(default_factory=Counter)
    """Counts of open requests, by model."""
    served_models: set[str] = field(default_factory=set)
    """The models for which it takes requests."""
    withdrawn: set[str] = field(default_factory=set)
    """The models that it is removing, which no replica may serve."""
    refreshed_at: float = 0.0
    """When it last began to read Serve's state. All replicas have the head node's clock."""


@dataclass(frozen=True)
class PeerUpdate:
    """What one ingress replica learns about the others in an exchange."""

    others: list[IngressReport]
    placements: list[Placement]
    """Where the others have sent requests since the last exchange."""
    refused: int
    """Requests refused by all replicas, including ended ones, so that the count never falls."""
    tokens: Counter[tuple[str, str]]
    """The token counts of all replicas, including ended ones."""


class IngressTable:
    def __init__(self) -> None:
        self._reports: dict[str, IngressReport] = {}
        self._heard_at: dict[str, float] = {}
        self._unread: dict[str, deque[Placement]] = {}
        self._refused: dict[str, int] = {}
        self._tokens: dict[str, Counter[tuple[str, str]]] = {}

    def join(self, replica: str, asked_port: int, free_port: int | None) -> int | None:
        """The port that a new replica is to share, or None if another program has it.

        `free_port` is what the replica got from an exclusive bind, if that succeeded.
        """
        shared = (one.port for one in self._live().values() if one.asked_port == asked_port)
        if (port := next(shared, free_port)) is not None:
            self.exchange(replica, IngressReport(asked_port, port), [])
        return port

    def exchange(
        self, replica: str, report: IngressReport, placements: list[Placement]
    ) -> PeerUpdate:
        self._reports[replica], self._heard_at[replica] = report, time.monotonic()
        self._refused[replica], self._tokens[replica] = report.refused, report.tokens
        others = {name: other for name, other in self._live().items() if name != replica}
        for name in others:
            self._unread[name].extend(placements)
        unread = list(self._unread.get(replica, ()))
        self._unread[replica] = deque(maxlen=_MOST_UNREAD_PLACEMENTS)
        tokens = sum(self._tokens.values(), Counter[tuple[str, str]]())
        return PeerUpdate(list(others.values()), unread, sum(self._refused.values()), tokens)

    def leave(self, replica: str) -> None:
        for table in (self._reports, self._heard_at, self._unread):
            table.pop(replica, None)

    def url(self) -> str | None:
        """The URL of the newest replica, since older ones may be leaving an earlier address."""
        return next((one.url for one in reversed(self._live().values()) if one.url), None)

    def _live(self) -> dict[str, IngressReport]:
        oldest = time.monotonic() - _SECONDS_TO_EXPIRE
        for replica in [name for name, heard in self._heard_at.items() if heard < oldest]:
            self.leave(replica)
        return self._reports
