"""Serve's choice of a replica: the one that holds the request's prefix, unless it is overloaded."""

import random
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tokenmill.cluster import prefixes
from tokenmill.cluster.ray_internals import replica_id_of


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """A request's second argument has its `prefix_keys`, or None for a random choice.

    A prefix's holder is passed over once it has `most_lead` more requests than the least busy.
    """

    def initialize_state(self, **kwargs: Any) -> None:
        self._most_lead = kwargs.get("most_lead")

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
        if keys := pending_request.args[1]:
            prefixes.table.record(prefixes.Placement(keys, replica_id_of(replica_id)))

    def _by_merit(self, replicas: list[RunningReplica], keys: list[int]) -> list[RunningReplica]:
        by_load = sorted(replicas, key=self._load)
        by_id = {replica_id_of(replica.replica_id): replica for replica in replicas}
        if (holder_id := prefixes.table.holder(keys, by_id)) is None:
            return by_load
        holder = by_id[holder_id]
        lead = self._load(holder) - self._load(by_load[0])
        if lead >= (self._most_lead or max(2, holder.max_ongoing_requests / 2)):
            return by_load
        return [holder, *(replica for replica in by_load if replica is not holder)]

    def _load(self, replica: RunningReplica) -> int:
        return int(self.replica_queue_len_cache.get(replica.replica_id) or 0)
