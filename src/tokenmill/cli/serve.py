"""`tokenmill serve`"""

import logging
from typing import Annotated, Any

from typer import Argument, Option

from tokenmill.cli import flags, server_flags
from tokenmill.cli.overrides import config_fields
from tokenmill.cli.server_flags import listed, read_list
from tokenmill.contracts.errors import ConfigError


def _limit(help: str) -> Any:
    return Option(min=1, help=f"{help} By default, inferred from the mode and the memory.")


def serve(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="Folders, GGUF files, hub names, URLs or model files."),
    ],
    host: server_flags.Host = "127.0.0.1",
    port: server_flags.Port = 8000,
    api_key: server_flags.ApiKey = None,
    api_keys: server_flags.ApiKeys = None,
    allow_no_key: server_flags.AllowNoKey = False,
    share: server_flags.Share = None,
    admin_key: server_flags.AdminKey = None,
    memory_budget: Annotated[
        str | None, Option(metavar="SIZE", help="The most that the server holds, such as 8GB.")
    ] = None,
    idle_seconds: Annotated[
        float | None, Option(min=0, max=1e9, help="Unload a model after so long without a request.")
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
    tensor_parallel: flags.TensorParallel = None,
    pipeline_parallel: flags.PipelineParallel = None,
    tensor_parallel_address: Annotated[
        str | None,
        Option(
            "--tensor-parallel-address",
            "--pipeline-parallel-address",
            metavar="HOST:PORT",
            help="Wait here for `tokenmill rank` on other hosts.",
        ),
    ] = None,
    shard_draft_model: Annotated[
        bool, Option("--shard-draft-model", help="Split the draft model too.")
    ] = False,
    kv_transfer_address: server_flags.KvTransferAddress = None,
    prefill_url: server_flags.PrefillUrl = None,
    min_prompt_tokens: server_flags.MinPromptTokens = None,
    max_num_sequence: Annotated[int | None, _limit("The batch size.")] = None,
    max_total_sequence_length: Annotated[int | None, _limit("The KV capacity.")] = None,
    max_single_sequence_length: Annotated[int | None, _limit("The context window.")] = None,
    prefill_chunk_size: Annotated[int | None, _limit("The most prompt tokens in a step.")] = None,
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The share of available memory to use, on a CPU too.")
    ] = None,
    prefix_cache_mode: Annotated[str | None, Option(help="radix (default) or disable.")] = None,
    prefill_mode: Annotated[str | None, Option(help="hybrid (default) or chunked.")] = None,
    overrides: flags.Overrides = "",
    max_queue: server_flags.MaxQueue = 256,
    drain_seconds: server_flags.DrainSeconds = 25,
    keep_alive_seconds: server_flags.KeepAliveSeconds = 10,
    allow_hosts: server_flags.AllowHosts = "",
    allow_media_hosts: Annotated[str, listed("Hosts from which images may be fetched.")] = "",
    allow_origins: server_flags.AllowOrigins = "",
    allow_methods: Annotated[str, listed("Methods that those may use.")] = "*",
    allow_headers: Annotated[str, listed("Headers that those may send.")] = "*",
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
    """Serve models behind the APIs of OpenAI, Anthropic and Ollama, with a web page.

    \b
    Examples:
      tokenmill serve HuggingFaceTB/SmolLM2-360M-Instruct --quantization q8
      tokenmill serve models.yaml --memory-budget 8GB
    """
    from tokenmill.cli.served_models import served_models, transfer_settings
    from tokenmill.server import runner
    from tokenmill.server.settings import ServerSettings, read_api_keys

    settings = ServerSettings(
        host=host,
        port=port,
        api_key=api_key,
        api_keys=read_api_keys(api_keys or ""),
        allow_no_key=allow_no_key,
        share=read_list(share or "", "--share"),
        admin_key=admin_key,
        allow_hosts=read_list(allow_hosts, "--allow-hosts"),
        allow_origins=read_list(allow_origins, "--allow-origins"),
        allow_methods=read_list(allow_methods, "--allow-methods"),
        allow_headers=read_list(allow_headers, "--allow-headers"),
        allow_credentials=allow_credentials,
        max_queue=max_queue,
        drain_seconds=drain_seconds,
        keep_alive_seconds=keep_alive_seconds,
        enable_tracing=enable_tracing,
        enable_debug=enable_debug,
    )
    settings.transfer = transfer_settings(
        kv_transfer_address, prefill_url, min_prompt_tokens, settings.peer_key
    )
    fields = config_fields(
        overrides,
        mode=mode,
        tensor_parallel_shards=tensor_parallel,
        pipeline_parallel_stages=pipeline_parallel,
        tensor_parallel_address=tensor_parallel_address,
        shard_draft_model=shard_draft_model,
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

    shared = {
        "name": served_model_name,
        "device": device,
        "quantization": quantization,
        "threads": threads,
        "lora": _read_adapters(lora or []),
        "allow_media_hosts": read_list(allow_media_hosts, "--allow-media-hosts"),
        "engine": fields,
    }
    logging.getLogger("tokenmill.server").setLevel(logging.INFO)
    directory = served_models(models, shared, memory_budget, idle_seconds, settings)
    runner.serve(directory, settings)


def _read_adapters(entries: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise ConfigError(f"--lora takes NAME=PATH, not {entry!r}.")
        if name in adapters:
            raise ConfigError(f"--lora: the name {name!r} is taken.")
        adapters[name] = path
    return adapters
