"""Joins a cluster. Ray reads its variables when it is imported, so this must come first."""

import logging
import os
import socket
import sys
from urllib.parse import urlsplit

from tokenmill.cluster.local_cluster import running_cluster
from tokenmill.cluster.naming import NAMESPACE
from tokenmill.contracts.errors import ClusterError
from tokenmill.system import hardware

_SECONDS_TO_ANSWER = 5


def require_ray() -> None:
    if sys.platform == "win32":
        raise ClusterError("Clusters need Linux or macOS. On Windows, run this command in WSL.")
    if not hardware.has_extra("cluster"):
        raise ClusterError(f"Clusters need Ray. Run `{hardware.install_command('cluster')}`.")


def connect(address: str | None) -> None:
    """Without an address, the cluster is the one that `deploy` has started on this machine."""
    require_ray()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    local = running_cluster()
    if local is not None and address in (None, local.address):
        os.environ.update(local.environment())
        os.environ.pop("RAY_AUTH_TOKEN", None)
        address = local.address
    if address is None:
        raise ClusterError("No cluster is running. Start one with `deploy`, or give --address.")
    _require_listener(address)

    import ray

    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray has no common base for these.
        reason = " ".join(str(error).split())
        raise ClusterError(f"Cannot join the cluster at {address}: {reason}") from None
    import ray.serve

    logging.getLogger("ray.serve").disabled = True


def _require_listener(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or parts.port is None:
            raise ValueError("the address must be the head's HOST:PORT, usually with port 6379")
        socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_ANSWER).close()
    except (OSError, ValueError) as error:
        raise ClusterError(f"Cannot reach a cluster at {address}: {error}.") from None
