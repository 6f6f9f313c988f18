"""Serve's choice of a replica: the one that holds the request's prefix, unless it is overloaded."""

import random
from collections import OrderedDict
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

_MOST_KEYS = 200_000


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """A request's second argument has its `prefix_keys`, or None for a random choice."""

    def initialize_state(self, **kwargs: Any) -> None:
        self._holders: OrderedDict[int, ReplicaID] = OrderedDict()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Serve takes the first of these that is not full."""
        order = random.sample(candidate_replicas, len(candidate_replicas))
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True
            if order and (keys := pending_request.args[1]) is not None:
                order = self._by_merit(order, keys)
        return [[replica] for replica in order]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        for key in pending_request.args[1] or ():
            self._holders[key] = replica_id
            self._holders.move_to_end(key)
        while len(self._holders) > _MOST_KEYS:
            self._holders.popitem(last=False)

    def _by_merit(self, replicas: list[RunningReplica], keys: list[int]) -> list[RunningReplica]:
        by_load = sorted(replicas, key=self._load)
        by_id = {replica.replica_id: replica for replica in replicas}
        holders = (by_id.get(self._holders.get(key)) for key in reversed(keys))
        if (holder := next(filter(None, holders), None)) is None:
            return by_load
        lead = self._load(holder) - self._load(by_load[0])
        if lead >= max(2, holder.max_ongoing_requests / 2):
            return by_load
        return [holder, *(replica for replica in by_load if replica is not holder)]

    def _load(self, replica: RunningReplica) -> int:
        return int(self.replica_queue_len_cache.get(replica.replica_id) or 0)
