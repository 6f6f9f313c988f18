"""The life of a rank other than 0. As a program, it reads the address and the token as JSON."""

import contextlib
import json
import logging
import os
import sys
from typing import Any

from tokenmill.api.config import EngineConfig
from tokenmill.api.runnable import LoadOptions, open_runnable
from tokenmill.backends import host
from tokenmill.backends.select import open_backend
from tokenmill.contracts.backend import Backend
from tokenmill.contracts.errors import TokenmillError
from tokenmill.parallel.launch import connect_to_leader
from tokenmill.parallel.worker import Models, work


def join(
    address: str,
    token: str,
    model: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    seconds: float = 0,
) -> None:
    """What is not given is as the leader has it. One that does not listen gets `seconds` to."""

    def open_models(order: dict[str, Any]) -> tuple[Backend, Models]:
        config, own_device = EngineConfig(**order["config"]), device or order["device"]
        config.model = model or config.model
        kind, _, index = own_device.partition(":")
        if order["is_local"] and kind in ("cuda", "rocm"):
            own_device = f"{kind}:{int(index or 0) + order['rank']}"
        if order["is_local"] and (cpus := host.cpus_of_rank(order["rank"])):
            os.sched_setaffinity(0, cpus)
        own_threads = threads or order["threads"]
        options = LoadOptions(config, own_device, order["quantization"], own_threads, False, {}, ())
        return open_backend(own_device, own_threads), open_runnable(options).models

    work(connect_to_leader(address, token, seconds), open_models)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The leader has said the same.
    with contextlib.suppress(TokenmillError):  # The leader reports it.
        join(*json.load(sys.stdin))
