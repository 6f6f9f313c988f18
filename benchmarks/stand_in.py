"""A replica without a model, which sends events at the pace and in the batches of a real one."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any

from tokenmill.contracts.request import RequestStats
from tokenmill.frontend.events import ChoiceEnd, End, Start, Text
from tokenmill.server.registry.jobs import Job

TOKENS_A_SECOND = 50
# A real replica sends what it has every 80 ms.
_TOKENS_A_BATCH = 4


class StandIn:
    def __init__(self, fields: dict[str, Any], version: str) -> None:
        self._name = fields["name"]

    async def reconfigure(self, posted: dict[str, Any]) -> None:
        """Serve needs this method of a deployment that has settings."""

    async def run(self, job: Job, prefix_keys: object) -> AsyncGenerator[list[Any]]:
        start, tokens = time.monotonic(), job.work.options["max_tokens"]
        yield [[Start(prompt_tokens=1)]]
        for sent in range(0, tokens, _TOKENS_A_BATCH):
            await asyncio.sleep(start + sent / TOKENS_A_SECOND - time.monotonic())
            yield [[Text(0, " word")] for _ in range(_TOKENS_A_BATCH)]
        stats = RequestStats(prompt_tokens=1, completion_tokens=tokens)
        yield [[Text(0, " word"), ChoiceEnd(0, "length")], [End(stats)]]
