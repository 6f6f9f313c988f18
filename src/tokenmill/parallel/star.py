"""The exchanges between ranks. All go through the leader, which adds in the order of the ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenmill.contracts.batch import F32
from tokenmill.ir.ops import Exchange
from tokenmill.parallel.link import Link


class Star:
    """The leader has a link to each other rank, and they have one to it."""

    def __init__(self, links: Sequence[Link], rank: int, size: int, share_host: bool) -> None:
        self.links = links
        self.rank = rank
        self.size = size
        self.share_host = share_host
        self.host = links[0].own_host
        self._on_close: list[Callable[[], None]] = []

    def on_close(self, action: Callable[[], None]) -> None:
        self._on_close.append(action)

    def close(self) -> None:
        for link in self.links:
            link.close()
        actions, self._on_close = self._on_close, []
        for action in actions:
            action()

    def announce(self, value: Any) -> Any:
        if self.rank > 0:
            return self.links[0].receive(may_take_long=True)
        for link in self.links:
            link.send(value)
        return value

    def exchange(self, op: Exchange, x: F32, out: F32) -> None:
        if not len(x):
            return
        if self.rank > 0:
            self.links[0].send_array(x, may_share=True)
            if not op.is_last:
                out[:] = self.links[0].receive_array(np.float32).reshape(out.shape)
            return
        out[:, op.own_columns(0)] = x
        for rank, link in enumerate(self.links, 1):
            theirs = link.receive_array(np.float32).reshape(len(out), -1)
            if op.edges is None:
                with np.errstate(all="ignore"):  # The sampler reports a NaN.
                    out += theirs
            else:
                out[:, op.own_columns(rank)] = theirs
        for link in () if op.is_last else self.links:
            link.send_array(out, may_share=True)
