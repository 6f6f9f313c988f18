"""The main loop of a rank other than 0. As a program, it reads an address and a token as JSON."""

import contextlib
import json
import logging
import sys
from functools import partial
from typing import Any

from tokenmill.backends.select import open_backend
from tokenmill.config.engine import EngineConfig
from tokenmill.contracts.backend import Backend
from tokenmill.contracts.errors import TokenmillError
from tokenmill.loading.load import describe, refusing_if_out_of_memory, resolve
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.placement import require_rank_device
from tokenmill.parallel.launch import connect_to_leader, connect_to_rank
from tokenmill.parallel.link import Link
from tokenmill.parallel.stage_worker import hold_stage
from tokenmill.parallel.worker import Models, following, hold_shards
from tokenmill.system import host

logger = logging.getLogger(__name__)


def join(
    address: str,
    token: str,
    model: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    seconds: float = 0,
    memory: int | None = None,
) -> None:
    """Hold a shard or a pipeline stage for the leader at `address`, until the leader ends.

    Settings that are not given are the leader's. The rank waits `seconds` for the leader to listen.
    `memory` is the most bytes that this rank may take. A pipeline is cut to fit it.
    """

    def own_settings(order: dict[str, Any]) -> tuple[str, int | None]:
        own_device = device or order["device"]
        kind, _, index = own_device.partition(":")
        if order["is_local"] and kind in ("cuda", "rocm"):
            own_device = f"{kind}:{int(index or 0) + order['number']}"
        return own_device, threads or order["threads"]

    def open_models(order: dict[str, Any]) -> tuple[Backend, Models]:
        config, (own_device, own_threads) = EngineConfig(**order["config"]), own_settings(order)
        config.model = model or config.model
        if order["is_local"] and (cpus := host.cpus_of_rank(order["number"])):
            host.pin(cpus)
        options = LoadOptions(
            config=config,
            device=own_device,
            quantization=order["quantization"],
            threads=own_threads,
            lora=order["lora"],
            adapter=order["adapter"],
            mmproj=order["mmproj"],
        )
        backend = open_backend(own_device, own_threads, config.batch_invariant)
        return backend, describe(options, resolve(options)).models

    def serve_leader(leader: Link) -> Link | None:
        """Returns the first rank of a pipeline stage, if the leader hands this one over to it."""
        while (order := leader.receive(may_take_long=True))["do"] == "report memory":
            backend = open_backend(*own_settings(order))
            free = {"available": backend.available_memory(), "is_hosts": not backend.has_own_memory}
            leader.send(free | {"offered": memory})
        if order["do"] == "follow":
            successor = connect_to_rank(order["address"], token, order["peer"])
            leader.send("It follows.")
            return successor
        if order["do"] == "stage":
            hold_stage(leader, order, token, partial(open_models, order))
        else:
            hold_shards(leader, order, token, *open_models(order), memory)
        return None

    if device is not None:
        require_rank_device(device)
    logger.info("Waiting for the leader at %s.", address)
    next_leader: Link | None = connect_to_leader(address, token, seconds)
    logger.info("Joined the leader. This process runs until the leader unloads the model.")
    while next_leader is not None:
        leader, next_leader = next_leader, None
        with following(leader), refusing_if_out_of_memory():
            next_leader = serve_leader(leader)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The leader has said the same.
    with contextlib.suppress(TokenmillError):  # The leader reports it.
        join(*json.load(sys.stdin))
