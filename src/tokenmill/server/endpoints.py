"""Starts the servers behind `tokenmill router`, and shares this machine out among them."""

import contextlib
import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from tokenmill.backends.select import chosen_device
from tokenmill.contracts.errors import ConfigError
from tokenmill.server.child_process import ChildServer
from tokenmill.server.proxy import Endpoint
from tokenmill.server.settings import ServerSettings, TransferSettings
from tokenmill.system import host

logger = logging.getLogger(__name__)

_NUMBERED_DEVICES = ("cuda", "rocm", "vulkan", "metal")
_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class EndpointSpec:
    """One endpoint's address, and the number of its tensor-parallel ranks."""

    host: str
    port: int
    ranks: int


@dataclass(frozen=True)
class Disaggregation:
    """Which prompts, and how much of them, the first endpoint computes for the others."""

    min_prompt_tokens: int
    decoder_share: float


def endpoint_entries(
    entry: Mapping[str, Any], specs: Sequence[EndpointSpec]
) -> list[dict[str, Any]]:
    """Each endpoint gets the next GPUs, or else an equal part of the cores and the memory."""
    kind, _, index = chosen_device(entry.get("device", "auto"), entry["threads"]).partition(":")
    stages = entry["engine"].get("pipeline_parallel_stages") or 1
    processes = [stages * spec.ranks for spec in specs]
    firsts = list(accumulate(processes, initial=int(index or 0)))
    has_own_device = kind in _NUMBERED_DEVICES
    threads = entry["threads"]
    if kind in ("cpu", "torch-cpu") and threads is None:
        threads = max(1, host.thread_budget().count // sum(processes))
    if "tensor_parallel_shards" in entry["engine"]:
        raise ConfigError(
            "With `router`, use --endpoint-num-gpus in place of tensor_parallel_shards."
        )
    memory = {"gpu_memory_utilization": _MEMORY_SHARE / (1 if has_own_device else len(specs))}
    return [
        {
            **entry,
            "device": f"{kind}:{first}" if has_own_device else kind,
            "threads": threads,
            "engine": memory | entry["engine"] | {"tensor_parallel_shards": spec.ranks},
        }
        for spec, first in zip(specs, firsts, strict=False)
    ]


@contextlib.contextmanager
def running_endpoints(
    entry: Mapping[str, Any],
    specs: Sequence[EndpointSpec],
    shared: ServerSettings,
    split: Disaggregation | None,
) -> Iterator[list[Endpoint]]:
    """`entry` is the model's, as in a model file. Without a `split`, all endpoints are alike."""
    secret = secrets.token_hex(32)
    endpoints: list[Endpoint] = []
    # Each one's settings are checked before any loads.
    checked = [replace(shared, host=one.host, port=one.port, allow_origins=()) for one in specs]
    with contextlib.ExitStack() as servers:
        for settings, own_entry in zip(checked, endpoint_entries(entry, specs), strict=True):
            is_prefill = split is not None and not endpoints
            if split is not None:
                # Every endpoint runs on this machine, so pages never leave the loopback interface.
                settings.transfer = TransferSettings(
                    "127.0.0.1",
                    0,
                    secret,
                    None if is_prefill else endpoints[0].server.base_url,
                    shared.peer_key,
                    split.min_prompt_tokens,
                    split.decoder_share,
                )
            server = servers.enter_context(ChildServer(own_entry, settings))
            role = "prefills" if is_prefill else "answers"
            logger.info("endpoint %d %s at %s", len(endpoints), role, server.base_url)
            endpoints.append(Endpoint(server, is_prefill))
        yield endpoints
