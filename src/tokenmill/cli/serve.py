"""`tokenmill serve`"""

import json
import logging
from typing import Annotated, Any

from typer import Option

from tokenmill.cli import flags
from tokenmill.cli.overrides import config_fields
from tokenmill.contracts.errors import ConfigError


def _limit(help: str) -> Any:
    return Option(min=1, help=f"{help} By default, inferred from the mode and the memory.")


def _listed(help: str) -> Any:
    return Option(metavar="LIST", help=f"{help} As JSON, or separated by commas.")


def serve(
    model: flags.Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="TOKENMILL_API_KEY", help="Guards every route but /health.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="By default, MODEL as typed.")] = None,
    mode: Annotated[str, Option(help="interactive, local or server.")] = "local",
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.CacheType = "f16",
    kv_cache_host_size: Annotated[
        str | None, Option(metavar="SIZE", help="Host memory for the prefix cache, such as 4GB.")
    ] = None,
    kv_cache_dir: flags.CacheDir = None,
    kv_cache_dir_size: flags.CacheDirSize = None,
    kv_cache_url: Annotated[
        str | None,
        Option(envvar="TOKENMILL_KV_CACHE_URL", help="A Redis or Valkey that replicas share."),
    ] = None,
    speculative_mode: flags.SpeculativeMode = "auto",
    draft_model: flags.DraftModel = None,
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="A PEFT adapter, which a request names as its model."),
    ] = None,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    max_num_sequence: Annotated[int | None, _limit("The batch size.")] = None,
    max_total_sequence_length: Annotated[int | None, _limit("The KV capacity.")] = None,
    max_single_sequence_length: Annotated[int | None, _limit("The context window.")] = None,
    prefill_chunk_size: Annotated[int | None, _limit("The most prompt tokens in a step.")] = None,
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The share of available memory to use, on a CPU too.")
    ] = None,
    prefix_cache_mode: Annotated[str | None, Option(help="radix (default) or disable.")] = None,
    prefill_mode: Annotated[str | None, Option(help="hybrid (default) or chunked.")] = None,
    overrides: Annotated[str, Option(help="Engine settings as MLC LLM's key=value;...")] = "",
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait; more get 429.")] = 256,
    drain_seconds: Annotated[
        float, Option(min=0, help="How long requests may go on after SIGTERM.")
    ] = 25,
    keep_alive_seconds: Annotated[
        float, Option(min=0.01, help="The longest silence in a stream.")
    ] = 10,
    allow_hosts: Annotated[str, _listed("Further names by which clients reach the server.")] = "",
    allow_media_hosts: Annotated[str, _listed("Hosts from which images may be fetched.")] = "",
    allow_origins: Annotated[str, _listed("Web origins that may call it.")] = "",
    allow_methods: Annotated[str, _listed("Methods that those may use.")] = "*",
    allow_headers: Annotated[str, _listed("Headers that those may send.")] = "*",
    allow_credentials: Annotated[
        bool, Option("--allow-credentials", help="Let those send credentials.")
    ] = False,
    enable_tracing: Annotated[
        bool, Option("--enable-tracing", help="Serve /debug/dump_event_trace.")
    ] = False,
    enable_debug: Annotated[
        bool, Option("--enable-debug", help="Serve the other /debug routes, and timings in usage.")
    ] = False,
    # MLC LLM's, so that its command lines keep working.
    model_lib: Annotated[str | None, Option(hidden=True)] = None,
    additional_models: Annotated[list[str] | None, Option(hidden=True)] = None,
) -> None:
    """Serve a model behind OpenAI's API.

    \b
    Example:
      tokenmill serve HuggingFaceTB/SmolLM2-360M-Instruct --quantization q8
    """
    from tokenmill.api.async_engine import AsyncEngine
    from tokenmill.api.config import EngineConfig
    from tokenmill.loaders.sources.downloads import without_secrets
    from tokenmill.server import runner
    from tokenmill.server.settings import ServerSettings

    if api_key is not None and not api_key.strip():
        raise ConfigError("--api-key is empty. Give a key, or leave the flag out.")
    settings = ServerSettings(
        host=host,
        port=port,
        api_key=api_key and api_key.strip(),
        allow_hosts=_read_list(allow_hosts, "--allow-hosts"),
        allow_origins=[text.rstrip("/") for text in _read_list(allow_origins, "--allow-origins")],
        allow_methods=_read_list(allow_methods, "--allow-methods"),
        allow_headers=_read_list(allow_headers, "--allow-headers"),
        allow_credentials=allow_credentials,
        max_queue=max_queue,
        drain_seconds=drain_seconds,
        keep_alive_seconds=keep_alive_seconds,
        enable_tracing=enable_tracing,
        enable_debug=enable_debug,
    )
    fields = config_fields(
        overrides,
        mode=mode,
        max_num_sequence=max_num_sequence,
        max_total_sequence_length=max_total_sequence_length,
        max_single_sequence_length=max_single_sequence_length,
        prefill_chunk_size=prefill_chunk_size,
        gpu_memory_utilization=gpu_memory_utilization,
        prefix_cache_mode=prefix_cache_mode,
        prefill_mode=prefill_mode,
        kv_cache_dtype=kv_cache_dtype,
        model_lib=model_lib,
        speculative_mode=speculative_mode,
        additional_models=[
            *([] if draft_model is None else [draft_model]),
            *(entry.split(",") for entry in additional_models or ()),
        ],
        kv_cache_host_size=kv_cache_host_size,
        kv_cache_dir=kv_cache_dir,
        kv_cache_dir_size=kv_cache_dir_size,
        kv_cache_url=kv_cache_url,
    )

    name = served_model_name or without_secrets(model)
    adapters = _read_adapters(lora or [], name)
    media_hosts = _read_list(allow_media_hosts, "--allow-media-hosts")

    def load_engine() -> AsyncEngine:
        return AsyncEngine(
            model,
            device,
            engine_config=EngineConfig(**fields),
            enable_tracing=enable_tracing,
            quantization=quantization,
            threads=threads,
            lora=adapters,
            allowed_media_hosts=media_hosts,
        )

    logging.getLogger("tokenmill.server").setLevel(logging.INFO)
    runner.serve(name, load_engine, settings)


def _read_adapters(entries: list[str], model_name: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise ConfigError(f"--lora takes NAME=PATH, not {entry!r}.")
        if name in (*adapters, model_name):
            raise ConfigError(f"--lora: the name {name!r} is taken.")
        adapters[name] = path
    return adapters


def _read_list(text: str, flag: str) -> list[str]:
    if not text.lstrip().startswith("["):
        return [part.strip() for part in text.split(",") if part.strip()]
    try:
        values: list[str] = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{flag} is not valid JSON: {error}.") from None
    if not all(isinstance(value, str) for value in values):
        raise ConfigError(f"{flag} must be a list of strings.")
    return values
