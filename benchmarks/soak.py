"""Mixed traffic on a small KV pool. Fails on a 5xx, a hang, a leak or a changed reply."""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

import httpx
import psutil

from benchmarks.machine import processor
from benchmarks.servers import Server, serving
from benchmarks.soak_models import CLIENTS, POOL_TOKENS, make_hybrid, model_file
from benchmarks.soak_traffic import KINDS, TEXT_MODELS, complete

LONGEST_REQUEST_SECONDS = 300
WARM_UP_SHARE = 0.25
MOST_GROWTH_MB = 5
_SECONDS_A_SAMPLE = 5


class Soak:
    def __init__(self, client: httpx.AsyncClient, pid: int) -> None:
        self._client, self._process = client, psutil.Process(pid)
        self.requests: Counter[str] = Counter()
        self.faults: list[str] = []
        self.megabytes: list[float] = []
        self.longest = 0.0

    async def run(self, seconds: float) -> None:
        await self._touch_buffers()
        end = time.monotonic() + seconds
        clients = (self._send(seed, end) for seed in range(CLIENTS))
        await asyncio.gather(self._watch_memory(end), *clients)
        await self._check_pages()
        unsent = [kind.__name__ for kind in KINDS if not self.requests[kind.__name__]]
        self.faults += [f"The run was too short for a request of the kind {one}." for one in unsent]

    async def status(self) -> dict:
        return (await self._client.get("/status")).raise_for_status().json()

    async def _touch_buffers(self) -> None:
        """Memory is taken on first use, and random traffic may need long to reach its peaks."""
        random = Random(CLIENTS)
        await self._use_whole_pools()
        for kind in KINDS:
            at_once = asyncio.gather(*(kind(self._client, random) for _ in range(CLIENTS)))
            await asyncio.wait_for(at_once, LONGEST_REQUEST_SECONDS)

    async def _send(self, seed: int, end: float) -> None:
        random = Random(seed)
        while (start := time.monotonic()) < end:
            (kind,) = random.choices(list(KINDS), list(KINDS.values()))
            try:
                await asyncio.wait_for(kind(self._client, random), LONGEST_REQUEST_SECONDS)
            except Exception as error:
                self.faults.append(f"{kind.__name__}: {error!r}")
                await asyncio.sleep(1)
            self.requests[kind.__name__] += 1
            self.longest = max(self.longest, time.monotonic() - start)

    async def _watch_memory(self, end: float) -> None:
        while time.monotonic() < end:
            memory = self._process.memory_info()
            used = memory.rss - memory.shared  # The system drops and rereads mapped files at will.
            self.megabytes.append(used / 1e6)
            await asyncio.sleep(_SECONDS_A_SAMPLE)

    async def _check_pages(self) -> None:
        await asyncio.sleep(_SECONDS_A_SAMPLE)  # For the last disconnect to be noticed.
        for model in (await self.status())["models"]:
            held = model["open_requests"], model["counters"]["kv_cache_used_tokens"]
            if any(held):
                self.faults.append(f"{model['name']} still has (requests, tokens) {held}")
        await self._use_whole_pools()

    async def _use_whole_pools(self) -> None:
        """This can end only if every page is to be had."""
        for name in TEXT_MODELS:
            whole_pool = complete(self._client, name, [1000] * (POOL_TOKENS - 8), max_tokens=8)
            await asyncio.wait_for(whole_pool, LONGEST_REQUEST_SECONDS)

    def settled_megabytes(self) -> list[float]:
        """The medians of the thirds of the time after the warm-up."""
        samples = self.megabytes[int(WARM_UP_SHARE * len(self.megabytes)) :]
        third = len(samples) // 3
        return [statistics.median(samples[n * third : (n + 1) * third]) for n in range(3)]


async def soak_and_report(server: Server, minutes: float) -> list[str]:
    async with httpx.AsyncClient(base_url=server.url, timeout=None, trust_env=False) as client:
        soak = Soak(client, server.pid)
        await soak.run(60 * minutes)
        metrics = (await client.get("/metrics")).text.splitlines()
    first, middle, last = soak.settled_megabytes()
    if last - first > MOST_GROWTH_MB:
        soak.faults.append(f"Memory grew by {last - first:.1f} MB after the warm-up.")
    print(f"{processor()}; {minutes:g} minutes of {CLIENTS} clients on {POOL_TOKENS} tokens")
    print(f"{soak.requests.total()} requests: {dict(soak.requests)}")
    print(f"The longest took {soak.longest:.0f} s.")
    print(*(line for line in metrics if line.startswith("tokenmill_preemptions")), sep="\n")
    print(f"Anonymous memory, by thirds: {first:.1f}, {middle:.1f}, {last:.1f} MB")
    return soak.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "models.json")
        hybrid = make_hybrid(Path(folder, "hybrid"))
        path.write_text(json.dumps(model_file(hybrid, arguments.threads)))
        command = [sys.executable, "-m", "benchmarks.soak_server", "serve", path]
        with serving([*command, "--batch-dir", Path(folder, "batch")], {}) as server:
            faults = asyncio.run(soak_and_report(server, arguments.minutes))
    print(*faults, f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
