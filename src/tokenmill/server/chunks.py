"""A streamed reply, as the routes read it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, Generic, cast

from tokenmill.api.call import Chunk
from tokenmill.api.results import Usage
from tokenmill.server.errors import ApiError


def refuse_aborted(result: Any) -> None:
    """No dialect's clients know this finish reason, and they would take the reply for whole."""
    if any(choice.finish_reason == "abort" for choice in result.choices):
        raise ApiError(503, "The request was aborted by a reset of the engine.", code="aborted")


class ChunkStream(AsyncIterator[Chunk], Generic[Chunk]):
    """It may be handed out while its model still loads. Whoever has it must close it."""

    def __init__(self, results: AsyncGenerator[Any], on_usage: Callable[[Usage], None]) -> None:
        self._on_usage = on_usage
        self._results = results
        self._start: asyncio.Future[int] = asyncio.ensure_future(anext(results))

    async def wait_for_start(self, seconds: float | None) -> None:
        """Raises what is wrong with the request, if that shows in time."""
        done, _ = await asyncio.wait([self._start], timeout=seconds)
        if done:
            self._start.result()

    async def prompt_tokens(self) -> int:
        return await self._start

    async def __anext__(self) -> Chunk:
        await self._start
        chunk = await anext(self._results)
        refuse_aborted(chunk)
        if chunk.usage is not None:
            self._on_usage(chunk.usage)
        return cast(Chunk, chunk)

    async def aclose(self) -> None:
        self._start.cancel()
        await asyncio.gather(self._start, return_exceptions=True)
        await self._results.aclose()
