"""Sends the requests at a set concurrency or rate."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import httpx

from tokenmill.bench.client import Outcome, time_request
from tokenmill.system.progress import progress_bar


@dataclass(frozen=True)
class Traffic:
    model: str
    endpoint: Literal["chat", "completions"]
    output_tokens: int
    ignore_eos: bool
    temperature: float
    concurrency: int | None
    rate: float | None
    """Requests a second, at the intervals of a Poisson process."""

    def request(self, prompt: str) -> tuple[str, dict[str, Any]]:
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": self.output_tokens,
            "temperature": self.temperature,
        }
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.endpoint == "completions":
            return "completions", body | {"prompt": prompt}
        return "chat/completions", body | {"messages": [{"role": "user", "content": prompt}]}


async def send_all(
    client: httpx.AsyncClient, traffic: Traffic, prompts: Sequence[str], generator: random.Random
) -> list[Outcome]:
    places = asyncio.Semaphore(traffic.concurrency or len(prompts))
    with progress_bar("Requests", len(prompts), "request") as bar:

        async def send(prompt: str, due: float) -> Outcome:
            await asyncio.sleep(due - time.perf_counter())
            async with places:
                outcome = await time_request(client, *traffic.request(prompt))
            bar.update()
            return outcome

        sends, due = [], time.perf_counter()
        for prompt in prompts:
            sends.append(send(prompt, due))
            due += generator.expovariate(traffic.rate) if traffic.rate else 0
        return await asyncio.gather(*sends)
