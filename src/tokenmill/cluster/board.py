"""Where replicas leave their news, as JSON in Ray's key-value store.

Asking a replica through Serve would count as traffic, and keep it from scaling down.
"""

import json
from typing import Any

from ray.experimental import internal_kv

_NAMESPACE = "tokenmill"


def post(app: str, key: str, value: object) -> None:
    internal_kv._internal_kv_put(f"{app}/{key}", json.dumps(value), namespace=_NAMESPACE)


def read(app: str, key: str) -> Any:
    """None if nothing was posted."""
    return json.loads(internal_kv._internal_kv_get(f"{app}/{key}", namespace=_NAMESPACE) or "null")


def erase(app: str, prefix: str = "") -> None:
    internal_kv._internal_kv_del(f"{app}/{prefix}", del_by_prefix=True, namespace=_NAMESPACE)
