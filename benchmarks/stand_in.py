"""A replica without a model, which sends chunks at the pace and in the batches of a real one."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from typing import Any

from tokenmill.api.results import ChatChunkChoice, ChatCompletionChunk, ChatDelta
from tokenmill.server.models.jobs import Job

TOKENS_A_SECOND = 50
# A real replica sends what it has every 80 ms.
_TOKENS_A_BATCH = 4


class StandIn:
    def __init__(self, fields: dict[str, Any], version: str) -> None:
        self._name = fields["name"]

    async def reconfigure(self, posted: dict[str, Any]) -> None:
        """Serve needs this method of a deployment that has settings."""

    async def run(self, job: Job, prefix_keys: object) -> AsyncGenerator[list[Any]]:
        request_id, start = f"chatcmpl-{secrets.token_hex(16)}", time.monotonic()

        def chunk(finish_reason: str | None = None) -> ChatCompletionChunk:
            delta = ChatDelta(content=" word")
            choice = ChatChunkChoice(index=0, delta=delta, finish_reason=finish_reason)
            return ChatCompletionChunk(id=request_id, created=0, model=self._name, choices=[choice])

        yield [len(job.arguments["messages"])]  # It stands for the prompt's token count.
        for sent in range(0, job.arguments["max_tokens"], _TOKENS_A_BATCH):
            await asyncio.sleep(start + sent / TOKENS_A_SECOND - time.monotonic())
            yield [chunk() for _ in range(_TOKENS_A_BATCH)]
        yield [chunk("length")]
