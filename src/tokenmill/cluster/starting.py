"""What a model's replica and the ingress both do as Serve starts them."""

import contextlib
import ipaddress
import logging
import secrets
from collections.abc import Iterator

import ray
from ray.serve._private import replica

from tokenmill.cluster import board
from tokenmill.contracts.errors import TokenmillError

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def starting(app: str, version: str) -> Iterator[None]:
    """The cause of a failure is posted, since Serve would bury it in a traceback."""
    _log_through_serve()
    _stay_on_loopback()
    try:
        yield
    except Exception as error:
        is_plain = isinstance(error, TokenmillError | OSError)
        message = str(error) if is_plain else repr(error)
        logger.error("It cannot start: %s", message, exc_info=not is_plain)
        board.post(app, f"failure/{version}", {"id": secrets.token_hex(8), "message": message})
        raise
    board.erase(app, f"failure/{version}")


def _log_through_serve() -> None:
    ours, serves = logging.getLogger("tokenmill"), logging.getLogger("ray.serve")
    ours.handlers, ours.propagate = list(serves.handlers), False
    ours.setLevel(logging.INFO)


def _stay_on_loopback() -> None:
    """Serve gives each replica a port on every interface, and has no setting for that."""
    address, add_port = ray.util.get_node_ip_address(), replica.add_port_to_grpc_server
    if ipaddress.ip_address(address).is_loopback:
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{address}:0")
