"""The first rank of a pipeline stage after the leader's."""

import contextlib
from collections.abc import Callable
from typing import Any

from tokenmill.contracts.backend import Backend, Capacity
from tokenmill.parallel.identity import identity_of, require_same
from tokenmill.parallel.inbox import Inbox
from tokenmill.parallel.launch import Joined, connect_to_rank, invite
from tokenmill.parallel.leader import Ranks, ShardedBackend
from tokenmill.parallel.link import Link
from tokenmill.parallel.messages import Message, send_message
from tokenmill.parallel.stage import Stage
from tokenmill.parallel.stages import stage_capacity, stage_of
from tokenmill.parallel.worker import Models, require_room


def hold_stage(
    leader: Link,
    order: dict[str, Any],
    token: str,
    open_models: Callable[[], tuple[Backend, Models]],
) -> None:
    """Joins the ring, loads a stage and runs it. `Pipeline.start` is the leader's side of this."""
    index, span, capacity = order["stage"], order["span"], Capacity(**order["capacity"])
    inbox = Inbox()
    inbox.listen(leader)

    def report(topic: str, **facts: object) -> None:
        send_message(leader, Message({"id": f"{topic} {index}", **facts}))

    def invited(topic: str, count: int) -> list[Link]:
        links = invite(leader.own_host, token, count, lambda at: report(topic, address=at))
        for link in links:
            cleanup.callback(link.close)
        return links

    with contextlib.ExitStack() as cleanup:
        shards = invited("shards", order["shards"] - 1) if order["shards"] > 1 else []
        if index > 1:
            (before,) = invited("inlet", 1)
            before.peer = f"Stage {index - 1}"
            inbox.listen(before)
        onward = leader
        if index < order["stages"] - 1:
            onward = connect_to_rank(inbox.next().header["address"], token, f"Stage {index + 1}")
            onward.streams = True
            cleanup.callback(onward.close)

        backend, models = open_models()
        plan, weights = models["target"]
        require_same(order["identity"], identity_of(plan, weights))
        ranks = None
        if shards:
            for link in shards:
                link.peer = f"{link.peer} of stage {index}"
            ranks = Ranks(backend, len(shards) + 1, lambda: Joined(shards, token), order)
            cleanup.callback(ranks.close)
            backend = ShardedBackend(ranks, "target", span)
        own = backend.footprint(stage_of(plan, span), weights, stage_capacity(plan, span, capacity))
        require_room(backend.available_memory(), own, capacity)
        report("checked")

        stage = Stage(index, backend, plan, weights, span, capacity)
        if ranks is not None:
            ranks.watch(inbox.fail)
        report("loaded", page_sizes=stage.page_sizes, arithmetic=backend.arithmetic)
        while True:
            if (passed := stage.handle(inbox.next())) is not None:
                send_message(onward, passed)
