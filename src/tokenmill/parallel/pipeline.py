"""The leader's side of a pipeline: it holds the first stage, and connects the others in a ring.

With tensor parallelism each stage is a group of ranks, whose first one speaks for it.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tokenmill.contracts.backend import Backend, Capacity
from tokenmill.parallel.inbox import Inbox
from tokenmill.parallel.launch import Joined, Launcher
from tokenmill.parallel.leader import Ranks
from tokenmill.parallel.link import Link
from tokenmill.parallel.messages import Message, send_message
from tokenmill.parallel.stages import Span


class Pipeline:
    def __init__(
        self, local: Backend, stages: int, shards: int, launcher: Launcher, order: Mapping[str, Any]
    ) -> None:
        """`order` tells the other ranks what to open."""
        self.local = local
        self.stages = stages
        self.shares_memory = launcher.is_local and not local.has_own_memory
        self.inbox = Inbox()
        self.links: list[Link] = []
        """To the first rank of each further stage."""
        self.first_stage = Ranks(local, shards, self._own_shards, order) if shards > 1 else None
        self._shards = shards
        self._launcher = launcher
        self._order = order
        self._joined: Joined | None = None
        self._is_closed = threading.Event()

    def memories(self, share: float) -> tuple[int, list[int]]:
        """The bytes that the first stage has, and those that each further one may use.

        This waits for the ranks on other hosts to join. Ranks on one host divide its memory.
        """
        shards, own = self._shards, self.local.available_memory()
        if self.shares_memory:
            return own, []
        if self._launcher.is_local:  # The cards of one host are taken to be alike.
            return shards * own, [int(share * shards * own)] * (self.stages - 1)
        links = self._launcher.join(self.stages * shards - 1).links
        for link in links:
            link.send({**self._order, "do": "report memory"})
        reports = [link.receive() for link in links]
        sharing = Counter(
            link.peer_host
            for link, report in zip(links, reports, strict=True)
            if report["is_hosts"]
        )
        if not self.local.has_own_memory:
            sharing[links[0].own_host] += 1
            own //= sharing[links[0].own_host]
        usable = []
        for link, report in zip(links, reports, strict=True):
            free = report["available"] // (sharing[link.peer_host] if report["is_hosts"] else 1)
            usable.append(report["offered"] or int(share * free))
        groups = [usable[first : first + shards] for first in range(shards - 1, len(links), shards)]
        return shards * own, [shards * min(group) for group in groups]

    def start(self, spans: Sequence[Span], capacity: Capacity, identity: Mapping[str, str]) -> None:
        """Returns when the other stages are connected, have checked their model, and load it."""
        shards = self._shards
        self._joined = joined = self._launcher.take(self.stages * shards - 1)
        self.links = joined.links[shards - 1 :: shards]
        common = {"stages": self.stages, "shards": shards, "capacity": asdict(capacity)}
        for stage, link in enumerate(self.links, 1):
            link.peer = f"Stage {stage}"
            place = {"stage": stage, "number": stage * shards, "span": spans[stage]}
            link.send({**self._order, **common, **place, "do": "stage", "identity": identity})
            self.inbox.listen(link)
        for stage in range(1, self.stages):
            if shards > 1:
                self._hand_over(stage, joined.links[stage * shards : (stage + 1) * shards - 1])
            if stage > 1:
                address = self.inbox.take(f"inlet {stage}").header["address"]
                send_message(self.links[stage - 2], Message({"address": address}))
        self.reports("checked")

    def reports(self, topic: str) -> list[dict[str, Any]]:
        """Waits for a report on this topic from each further stage."""
        return [self.inbox.take(f"{topic} {stage}").header for stage in range(1, self.stages)]

    def watch(self, on_loss: Callable[[str], None]) -> None:
        def lose(loss: str) -> None:
            if not self._is_closed.is_set():
                on_loss(loss)
                self.close()

        self.inbox.watch(lose)
        if self.first_stage is not None:
            self.first_stage.watch(self.inbox.fail)

    def close(self) -> None:
        self._is_closed.set()
        if self.first_stage is not None:
            self.first_stage.close()
        if self._joined is not None:
            self._joined.close()

    def _hand_over(self, stage: int, shards: Sequence[Link]) -> None:
        """Tells these ranks to leave the leader, and to follow their stage's first rank."""
        address = self.inbox.take(f"shards {stage}").header["address"]
        for link in shards:
            link.send({"do": "follow", "address": address, "peer": f"Stage {stage}"})
            link.receive()
            link.close()

    def _own_shards(self) -> Joined:
        assert self._joined is not None, "the target is loaded before any draft model"
        return Joined(self._joined.links[: self._shards - 1], self._joined.token)
