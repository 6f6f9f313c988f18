"""Opens the stores that the settings name for the prefix cache."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenmill.config.engine import EngineConfig
from tokenmill.config.option import read_size
from tokenmill.contracts.backend import NativeExecutor
from tokenmill.contracts.errors import ConfigError
from tokenmill.engine.tiers.device_pages import DevicePages
from tokenmill.engine.tiers.disk_store import DiskStore
from tokenmill.engine.tiers.hierarchy import CacheHierarchy
from tokenmill.engine.tiers.memory_store import MemoryStore
from tokenmill.engine.tiers.store import Store
from tokenmill.engine.tiers.transfers import Transfers
from tokenmill.ir.state import StateGroup
from tokenmill.system import hardware

_DISK_BYTES = 20 * 10**9


def open_stores(config: EngineConfig) -> list[Store]:
    """The tiers below the KV cache, fastest first."""
    stores: list[Store] = []
    if host_bytes := read_size(config.kv_cache_host_size):
        stores.append(MemoryStore(host_bytes))
    if config.kv_cache_dir is not None:
        capacity = read_size(config.kv_cache_dir_size) or _DISK_BYTES
        stores.append(DiskStore(Path(os.path.expanduser(config.kv_cache_dir)).absolute(), capacity))
    if config.kv_cache_url is not None:
        if not hardware.has_extra("redis"):
            raise ConfigError(
                f"kv_cache_url needs a client: `{hardware.install_command('redis')}`."
            )
        from tokenmill.engine.tiers.redis_store import RedisStore

        without_password = re.sub(r"(?s)(?<=://).*@|\?.*", "", config.kv_cache_url)
        stores.append(RedisStore(config.kv_cache_url, without_password))
    return stores


def open_transfers(
    executor: NativeExecutor,
    states: tuple[StateGroup, ...],
    stores: Sequence[Store],
    identity: Mapping[str, str],
) -> Transfers:
    """`identity` is all that decides a page's bytes, apart from its tokens and cache salt."""
    device = DevicePages(executor, states)
    hierarchy = (
        open_hierarchy(stores, [*identity.values()], states, device.page_bytes) if stores else None
    )
    return Transfers(device, identity, hierarchy)


def open_hierarchy(
    stores: Sequence[Store],
    identity: Sequence[str],
    states: Sequence[StateGroup],
    page_bytes: Sequence[int],
) -> CacheHierarchy:
    for store in stores:
        if store.capacity <= sum(page_bytes):
            raise ConfigError(
                f"The size of the KV cache in {store.name} leaves no room for a page of "
                f"{sum(page_bytes)} bytes. Give a size such as '4GB'."
            )
    pairs = zip(states, page_bytes, strict=True)
    growing = sum(size for state, size in pairs if state.kind != "recurrent")
    return CacheHierarchy(stores, identity, growing if any(s.kind == "full" for s in states) else 0)
