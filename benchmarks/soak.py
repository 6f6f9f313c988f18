"""Mixed traffic on a small KV pool. Fails on a 5xx, a hang, a leak or a changed reply."""

import argparse
import asyncio
import json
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
from benchmarks.soak_traffic import KINDS, TEXT_MODELS, complete, echo_vocabulary

LONGEST_REQUEST_SECONDS = 300
PERIODS = 4
MOST_GROWTH_MB = 5
# The server returns freed memory every ten seconds. Under load, that swings it by tens of MB.
_SECONDS_TO_SETTLE = 15


class Soak:
    def __init__(self, client: httpx.AsyncClient, pid: int) -> None:
        self._client, self._process = client, psutil.Process(pid)
        self.requests: Counter[str] = Counter()
        self.faults: list[str] = []
        self.megabytes: list[float] = []
        """After each period."""
        self.longest = 0.0

    async def run(self, seconds: float) -> None:
        await self._warm_up()
        randoms = [Random(seed) for seed in range(CLIENTS)]
        for _ in range(PERIODS):
            end = time.monotonic() + seconds / PERIODS
            await asyncio.gather(*(self._send(random, end) for random in randoms))
            await asyncio.sleep(_SECONDS_TO_SETTLE)
            self._measure_memory()
            await self._check_pages()
        unsent = [kind.__name__ for kind in KINDS if not self.requests[kind.__name__]]
        self.faults += [f"The run was too short for a request of the kind {one}." for one in unsent]

    async def _warm_up(self) -> None:
        """Memory is taken on first use, and random traffic may need long to reach its peaks."""
        random = Random(CLIENTS)
        await self._use_whole_pools()
        await echo_vocabulary(self._client)
        for kind in KINDS:
            at_once = asyncio.gather(*(kind(self._client, random) for _ in range(CLIENTS)))
            await asyncio.wait_for(at_once, LONGEST_REQUEST_SECONDS)

    async def _send(self, random: Random, end: float) -> None:
        while (start := time.monotonic()) < end:
            (kind,) = random.choices(list(KINDS), list(KINDS.values()))
            try:
                await asyncio.wait_for(kind(self._client, random), LONGEST_REQUEST_SECONDS)
            except Exception as error:
                self.faults.append(f"{kind.__name__}: {error!r}")
                await asyncio.sleep(1)
            self.requests[kind.__name__] += 1
            self.longest = max(self.longest, time.monotonic() - start)

    def _measure_memory(self) -> None:
        """Mapped files do not count, since the system drops and rereads their pages at will."""
        memory = self._process.memory_info()
        self.megabytes.append((memory.rss - memory.shared) / 1e6)

    async def _check_pages(self) -> None:
        status = (await self._client.get("/status")).raise_for_status().json()
        for model in status["models"]:
            held = model["open_requests"], model["counters"]["kv_cache_used_tokens"]
            if any(held):
                self.faults.append(f"{model['name']} still has (requests, tokens) {held}")
        await self._use_whole_pools()

    async def _use_whole_pools(self) -> None:
        """This can end only if every page is to be had."""
        for name in TEXT_MODELS:
            whole_pool = complete(self._client, name, [1000] * (POOL_TOKENS - 8), max_tokens=8)
            await asyncio.wait_for(whole_pool, LONGEST_REQUEST_SECONDS)


async def soak_and_report(server: Server, minutes: float) -> list[str]:
    async with httpx.AsyncClient(base_url=server.url, timeout=None, trust_env=False) as client:
        soak = Soak(client, server.pid)
        await soak.run(60 * minutes)
        metrics = (await client.get("/metrics")).text.splitlines()
    if (growth := soak.megabytes[-1] - soak.megabytes[0]) > MOST_GROWTH_MB:
        soak.faults.append(f"Memory grew by {growth:.1f} MB after the first period.")
    print(f"{processor()}; {minutes:g} minutes of {CLIENTS} clients on {POOL_TOKENS} tokens")
    print(f"{soak.requests.total()} requests: {dict(soak.requests)}")
    print(f"The longest took {soak.longest:.0f} s.")
    print(*(line for line in metrics if line.startswith("tokenmill_preemptions")), sep="\n")
    print("MB of memory after each period:", *(f"{size:.1f}" for size in soak.megabytes))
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
