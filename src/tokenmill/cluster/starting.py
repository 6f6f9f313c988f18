"""What a model's replica and the ingress both do as Serve starts them."""

import contextlib
import logging
import secrets
from collections.abc import Iterator

from tokenmill.cluster import shared_state
from tokenmill.cluster.ray_internals import keep_replica_on_loopback
from tokenmill.contracts.errors import TokenmillError
from tokenmill.system.logs import escape_record
from tokenmill.system.out_of_memory import plain_message

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def starting(app: str, version: str) -> Iterator[None]:
    """Wraps a replica's start. A failure goes to the shared actor, as Serve would bury it."""
    _log_through_serve()
    keep_replica_on_loopback()
    try:
        yield
    except Exception as error:
        plain = plain_message(error, TokenmillError, OSError)
        message = plain or repr(error)
        logger.error("It cannot start: %s", message, exc_info=plain is None)
        failure = {"id": secrets.token_hex(8), "message": message}
        shared_state.call("put", app, {f"failure/{version}": failure})
        raise
    shared_state.call("erase", app, f"failure/{version}")


def _log_through_serve() -> None:
    ours, serves = logging.getLogger("tokenmill"), logging.getLogger("ray.serve")
    ours.handlers, ours.propagate = list(serves.handlers), False
    for handler in ours.handlers:
        handler.addFilter(escape_record)
    ours.setLevel(logging.INFO)
