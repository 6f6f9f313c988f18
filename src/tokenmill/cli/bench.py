"""`tokenmill bench`"""

import json
import re
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from tokenmill.cli import flags
from tokenmill.cli.result_file import ResultFile
from tokenmill.contracts.errors import ConfigError

# Models have http URLs too: on the hub, in git, or as a file.
_SERVER_URL = re.compile(
    r"https?://(?!huggingface\.co/|hf\.co/)(?!.*\.(git|gguf)\b)", re.IGNORECASE
)
_MODEL_FLAGS = ("quantization", "threads")
_SERVER_FLAGS = (
    "model",
    "api_key",
    "requests",
    "rate",
    "dataset",
    "endpoint",
    "warmup",
    "seed",
    "timeout",
)


class Endpoint(str, Enum):
    chat = "chat"
    completions = "completions"


def bench(
    context: typer.Context,
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL|MODEL",
            help="The URL of an OpenAI-compatible server, or a model to run in this process.",
        ),
    ],
    model: Annotated[
        str | None,
        Option(help="The model to request. By default, the first that the server lists."),
    ] = None,
    api_key: Annotated[str | None, Option(help="The server's API key.")] = None,
    requests: Annotated[int, Option(min=1, help="The number of timed requests.")] = 32,
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            help="The most requests in flight at once. By default, 1, or no limit with --rate.",
        ),
    ] = None,
    rate: Annotated[
        float | None,
        Option(min=1e-6, help="Start this many requests a second, at Poisson intervals."),
    ] = None,
    dataset: Annotated[
        Path | None,
        Option(
            help="A ShareGPT file, as a JSON list or JSON lines, whose first user turns are "
            "the prompts. By default, random words."
        ),
    ] = None,
    input_tokens: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of words in a random prompt. Each word is usually one token. By "
            "default, 128.",
        ),
    ] = None,
    output_tokens: Annotated[int, Option(min=1, help="The most tokens in a reply.")] = 64,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Ask for replies of exactly --output-tokens tokens.")
    ] = False,
    endpoint: Annotated[Endpoint, Option(help="The API to call.")] = Endpoint.chat,
    temperature: Annotated[float, Option(min=0, help="The sampling temperature.")] = 0,
    warmup: Annotated[
        int, Option(min=0, help="The number of untimed requests that are sent first.")
    ] = 1,
    seed: Annotated[
        int | None,
        Option(
            help="The seed of the prompts. The server may have cached the prompts of a "
            "repeated seed. By default, random."
        ),
    ] = None,
    timeout: Annotated[
        float,
        Option(min=0.001, help="A request fails if the server is silent for this many seconds."),
    ] = 600,
    quantization: flags.Quantization = None,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Also save the result in this JSON file.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the output file if it exists.")] = False,
) -> None:
    """Measure a server's throughput and latency under load, or time a model in this process.

    \b
    Example:
      tokenmill bench http://127.0.0.1:8000 --concurrency 4 --ignore-eos
      tokenmill bench HuggingFaceTB/SmolLM2-360M-Instruct --quantization q4
    """
    is_server = _SERVER_URL.match(url) is not None
    kind = "a server" if is_server else "a model"
    for name in _MODEL_FLAGS if is_server else _SERVER_FLAGS:
        if (source := context.get_parameter_source(name)) is not None and source.name != "DEFAULT":
            raise ConfigError(f"--{name.replace('_', '-')} does not go with {kind}.")
    file = None if output is None else ResultFile(output, force)
    if not is_server:
        from tokenmill.backends.cpu.backend import CpuBackend
        from tokenmill.loading.checkpoints import open_model
        from tokenmill.workbench import profiling

        work = profiling.Workload(concurrency or 1, input_tokens or 128, output_tokens, temperature)
        backend = CpuBackend(threads)
        _show(
            profiling.profile(open_model(url, quantization), backend, work),
            profiling.as_table,
            as_json,
            file,
        )
        return

    import asyncio
    import dataclasses
    import random

    from tokenmill.bench import client, prompts, report
    from tokenmill.bench.traffic import Traffic, send_all

    seed = random.randrange(2**32) if seed is None else seed
    generator = random.Random(seed)
    if dataset is None:
        texts = prompts.random_prompts(warmup + requests, input_tokens or 128, generator)
    elif input_tokens is None:
        texts = prompts.sharegpt_prompts(dataset, warmup + requests, generator)
    else:
        raise ConfigError("--input-tokens is for random prompts, and does not go with --dataset.")
    at_once = 1 if concurrency is None and rate is None else concurrency

    async def run() -> dict[str, object]:
        async with client.open_client(url, api_key, timeout) as session:
            name = model or await client.first_model(session)
            traffic = Traffic(
                name, endpoint.value, output_tokens, ignore_eos, temperature, at_once, rate
            )
            for text in texts[:warmup]:
                if error := (await client.time_request(session, *traffic.request(text))).error:
                    raise ConfigError(f"The warm-up request to {url} failed: {error}")
            outcomes = await send_all(session, traffic, texts[warmup:], generator)
        settings = {"url": url, "seed": seed, **dataclasses.asdict(traffic)}
        return {"settings": settings, **report.summarize(outcomes)}

    summary = asyncio.run(run())
    _show(summary, report.as_table, as_json, file)
    if summary["failed"]:
        raise typer.Exit(1)


def _show(
    summary: dict[str, Any],
    as_table: Callable[[dict[str, Any]], str],
    as_json: bool,
    file: ResultFile | None,
) -> None:
    print(json.dumps(summary, indent=2) if as_json else as_table(summary))
    if file is not None:
        file.save(summary, has_failures=bool(summary.get("failed")))
