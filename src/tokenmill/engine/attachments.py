"""The encoder's rows for one prompt. Only those that the cache does not cover are computed."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

from tokenmill.contracts.batch import F32
from tokenmill.contracts.prompt import Attachment
from tokenmill.engine.encoder import Encoder

NO_BARRIER = sys.maxsize


class AttachedRows:
    def __init__(
        self, attachments: Sequence[Attachment], owner: object, last_barrier: int = NO_BARRIER
    ) -> None:
        """`last_barrier` stays when every row is there."""
        self._last_barrier = last_barrier
        self._attachments = attachments
        self._owner = owner
        self._asked: set[int] = set()
        self._rows: dict[int, F32] = {}

    def barrier(self, computed: int, encoder: Encoder) -> int:
        """Ask for what a sequence still needs, and return how far it can go meanwhile."""
        missing = [
            own for own in self._attachments if own.stop > computed and own.start not in self._rows
        ]
        for attachment in missing:
            if attachment.start not in self._asked:
                self._asked.add(attachment.start)
                encoder.add(
                    self._owner,
                    attachment.passage,
                    partial(self._rows.__setitem__, attachment.start),
                )
        return max(computed, missing[0].start) if missing else self._last_barrier

    def between(self, start: int, end: int) -> Iterator[F32]:
        for own in self._attachments:
            if own.start < end and start < own.stop:
                yield self._rows[own.start][max(0, start - own.start) : end - own.start]
