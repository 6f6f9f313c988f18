"""Opens the stores that the settings name for the prefix cache."""

import importlib.util
from pathlib import Path

from tokenmill.api.config import EngineConfig, size_in_bytes
from tokenmill.contracts.errors import ConfigError
from tokenmill.engine.tiers.disk_store import DiskStore
from tokenmill.engine.tiers.memory_store import MemoryStore
from tokenmill.engine.tiers.store import Store
from tokenmill.loaders.sources.downloads import without_secrets

_DISK_BYTES = 20 * 10**9


def open_stores(config: EngineConfig) -> list[Store]:
    """Nearest first."""
    stores: list[Store] = []
    if host_bytes := size_in_bytes(config, "kv_cache_host_size"):
        stores.append(MemoryStore(host_bytes))
    if config.kv_cache_dir is not None:
        capacity = size_in_bytes(config, "kv_cache_dir_size") or _DISK_BYTES
        stores.append(DiskStore(Path(config.kv_cache_dir).expanduser().absolute(), capacity))
    if config.kv_cache_url is not None:
        if importlib.util.find_spec("redis") is None:
            raise ConfigError("kv_cache_url needs a client: `pip install 'tokenmill[redis]'`.")
        from tokenmill.engine.tiers.redis_store import RedisStore

        stores.append(RedisStore(config.kv_cache_url, without_secrets(config.kv_cache_url)))
    return stores
