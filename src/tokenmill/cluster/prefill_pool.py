"""How a decode replica has its model's prefill pool compute a prompt."""

import asyncio
import contextlib
from typing import Any

from ray import serve

from tokenmill.cluster.naming import app_of
from tokenmill.cluster.serve_state import read_apps
from tokenmill.contracts.errors import ClusterError

# A call that no replica has taken in this time makes the decoder ask Serve whether there is one.
_SECONDS_TO_ACCEPT = 0.5


class PrefillClient:
    def __init__(self, model: str) -> None:
        self._app = app_of(model, "prefill")
        self._handle: Any = None
        self._waking: asyncio.Task[None] | None = None

    async def prefill(self, ticket: str, prefix_keys: list[int] | None, secret: str) -> None:
        """Returns when the pages have arrived. Raises if the pool has no replica, or fails."""
        if self._waking is not None and not self._waking.done():
            raise ClusterError("The prefill pool has no replica.")
        if self._handle is None:
            self._handle = await asyncio.to_thread(serve.get_app_handle, self._app)
        replies = self._handle.options(stream=True).prefill.remote(ticket, prefix_keys, secret)
        accepted = asyncio.ensure_future(anext(replies))
        try:
            while not (await asyncio.wait([accepted], timeout=_SECONDS_TO_ACCEPT))[0]:
                await self._require_replica(accepted)
            accepted.result()
            async for error in replies:
                raise error
        finally:
            accepted.cancel()
            replies.cancel()

    async def _require_replica(self, accepted: asyncio.Future[Any]) -> None:
        """Serve would hold the call until a replica has loaded, and decoding here is sooner."""
        app = (await asyncio.to_thread(read_apps)).get(self._app)
        if accepted.done() or (app is not None and app.running):
            return
        if app is not None and (self._waking is None or self._waking.done()):
            self._waking = asyncio.create_task(self._wake(app.entry.start_timeout_s))
        raise ClusterError("The prefill pool has no replica.")

    async def _wake(self, seconds: float) -> None:
        """Keep one empty call in Serve's queue, which scales the pool up from zero."""
        reply = self._handle.wake.remote(None, None)
        try:
            with contextlib.suppress(Exception):  # The next long prompt tries again.
                await asyncio.wait_for(reply, seconds)
        finally:
            reply.cancel()
