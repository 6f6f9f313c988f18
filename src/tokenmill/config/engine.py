"""The engine's options. docs/options.md is generated from them."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NoReturn

from tokenmill.config.credentials import MASK, is_masked, masked
from tokenmill.config.option import (
    Option,
    OptionError,
    ignored_option,
    options_of,
    refuse_empty,
    size_option,
    validate,
)
from tokenmill.contracts.errors import ConfigError
from tokenmill.system import variables

Mode = Literal["local", "interactive", "server"]

_MODES_WITH_MODEL = ("small_draft", "eagle", "medusa")
_MOST_RANKS = 64
_TIERS = ("kv_cache_host_size", "kv_cache_dir", "kv_cache_url")
_URL_FIELDS = ("model", "additional_models", "kv_cache_url")


def _check_draft_models(entries: list[Any]) -> None:
    if len(entries) > 1:
        raise ValueError("Input should list at most one draft model")
    if entries and not isinstance(_first_of(entries[0]), str | os.PathLike):
        raise ValueError("Input should give a draft model's name or path")


def _first_of(entry: Any) -> Any:
    """An entry of `additional_models` is a name, or MLC LLM's pair of a name and a library."""
    return entry[0] if isinstance(entry, list | tuple) and entry else entry


@dataclass
class EngineConfig:
    """Values left as None are inferred; `Engine.engine_config` has them filled in."""

    # Callers may give these by position, so a new option goes last.
    model: str | None = None
    model_lib: Annotated[
        str | os.PathLike[str] | None, ignored_option("models need no compiling")
    ] = None
    additional_models: Annotated[
        list[Any],
        Option(
            "A draft model for speculative decoding: a smaller model with the same "
            "vocabulary, or an EAGLE or Medusa head.",
            check=_check_draft_models,
            flags=("--draft-model",),
            metavar="MODEL",
            parse=lambda name: [name],
        ),
    ] = field(default_factory=list)
    mode: Annotated[
        Mode | None,
        Option(
            "The load that the engine is sized for: interactive runs 1 sequence at a time, "
            "local 4 and server 128. By default, local."
        ),
    ] = None
    tensor_parallel_shards: Annotated[
        int | None,
        Option(
            "Tensor parallelism: split each layer over this many processes (ranks). By default, 1.",
            ge=1,
            flags=("--tensor-parallel",),
        ),
    ] = None
    pipeline_parallel_stages: Annotated[
        int | None,
        Option(
            "Pipeline parallelism: divide the layers among this many stages. By default, 1.",
            ge=1,
            flags=("--pipeline-parallel",),
        ),
    ] = None
    opt: Annotated[str | None, ignored_option("models need no compiling")] = None
    gpu_memory_utilization: Annotated[
        float | None,
        Option(
            "The fraction of the available memory that the engine may use, on a CPU too. By "
            "default, 0.85.",
            gt=0,
            le=1,
        ),
    ] = None
    kv_cache_page_size: Annotated[
        int,
        Option(
            "The number of tokens in a page of the KV cache.",
            ge=16,
            le=16,
            expected="16",
            hidden=True,
        ),
    ] = 16
    max_num_sequence: Annotated[
        int | None,
        Option(
            "The batch size: how many sequences run at once. Further requests and choices "
            "wait. By default, set by the mode.",
            ge=1,
        ),
    ] = None
    max_total_sequence_length: Annotated[
        int | None,
        Option(
            "The capacity of the KV cache in tokens. If the running requests outgrow it, the "
            "newest are paused. By default, set by the mode and the memory.",
            ge=2,
        ),
    ] = None
    max_single_sequence_length: Annotated[
        int | None,
        Option(
            "The context window: the most tokens in a prompt plus its reply. By default, the "
            "model's, as far as memory allows.",
            ge=2,
        ),
    ] = None
    prefill_chunk_size: Annotated[
        int | None,
        Option(
            "The most prompt tokens that are computed in one step. By default, 512, or more "
            "on a large GPU.",
            ge=1,
        ),
    ] = None
    sliding_window_size: Annotated[
        int | None,
        Option(
            "Attend only to this many of the latest tokens. -1 keeps the model's own window. "
            "By default, the model's.",
            ge=-1,
            le=2**31 - 1,
            check=refuse_empty,
            expected="a number of tokens, or -1 for the model's own",
        ),
    ] = None
    attention_sink_size: Annotated[
        int | None,
        Option(
            "How many tokens at the start of a sequence stay visible when the sliding window "
            "moves on. By default, 0.",
            ge=-1,
            le=256,
        ),
    ] = None
    max_history_size: Annotated[
        int | None, ignored_option("recurrent state is saved as memory allows")
    ] = None
    kv_state_kind: Annotated[
        Literal["kv_cache", "rnn_state"] | None,
        Option(
            "Refuse the model unless it has this kind of state. MLC LLM's programs may set it.",
            hidden=True,
        ),
    ] = None
    speculative_mode: Annotated[
        Literal["auto", "disable", "ngram", "mtp", "small_draft", "eagle", "medusa"],
        Option(
            "Where speculative decoding gets its draft tokens. auto uses n-gram lookup, "
            "together with a draft model or the model's own head if there is one."
        ),
    ] = "auto"
    spec_draft_length: Annotated[
        int,
        Option(
            "The number of draft tokens in a step. With 0, the engine adapts the number.",
            ge=0,
            le=32,
        ),
    ] = 0
    spec_tree_width: Annotated[
        int, Option("How many alternative draft tokens are tried at each position.", ge=1, le=16)
    ] = 1
    prefix_cache_mode: Annotated[
        Literal["radix", "disable"],
        Option(
            "With radix, a request reuses the KV cache of earlier requests that have the same "
            "prefix. disable turns that off."
        ),
    ] = "radix"
    prefix_cache_max_num_recycling_seqs: Annotated[
        int | None,
        Option(
            "How many finished sequences stay in the prefix cache. -1 keeps all that fit. By "
            "default, -1.",
            ge=-1,
        ),
    ] = None
    prefill_mode: Annotated[
        Literal["hybrid", "chunked"],
        Option(
            "With hybrid, prefill and decoding share a step. With chunked, decoding waits "
            "until prefill is done."
        ),
    ] = "hybrid"
    verbose: Annotated[
        bool,
        Option(
            "Print the start-up message. If this is off, the message is logged at the level INFO.",
            flags=("--verbose/--no-verbose",),
        ),
    ] = True
    kv_cache_dtype: Annotated[
        Literal["auto", "f16", "q16", "q8", "q4"],
        Option(
            "The number format of the KV cache. auto takes 16 bits a value; q8 needs about "
            "52% of that memory, and q4 28%."
        ),
    ] = "auto"
    kv_cache_host_size: Annotated[
        int | str | None,
        size_option("Extend the prefix cache with this much host memory, such as 4GB."),
    ] = None
    kv_cache_dir: Annotated[
        str | os.PathLike[str] | None,
        Option(
            "Save the prefix cache in this folder, so that it survives a restart.",
            check=refuse_empty,
            expected="a path that is not empty",
            metavar="DIR",
        ),
    ] = None
    kv_cache_dir_size: Annotated[
        int | str | None,
        size_option("The most disk space for the prefix cache's folder. By default, 20GB."),
    ] = None
    kv_cache_url: Annotated[
        str | None,
        Option(
            "The URL of a Redis or Valkey server through which replicas share their prefix cache.",
            check=refuse_empty,
            expected="text that is not empty",
            metavar="URL",
            envvar=variables.KV_CACHE_URL.name,
        ),
    ] = field(default=None, repr=False)
    tensor_parallel_address: Annotated[
        str | None,
        Option(
            "Listen at this address for ranks that `tokenmill rank` starts on other hosts.",
            flags=("--tensor-parallel-address", "--pipeline-parallel-address"),
            metavar="HOST:PORT",
        ),
    ] = None
    shard_draft_model: Annotated[
        bool, Option("Apply tensor parallelism to the draft model too.")
    ] = False
    clamp_sequence_length: Annotated[
        bool,
        Option(
            "If the given context window exceeds the model's, lower it with a warning instead "
            "of refusing it."
        ),
    ] = False
    max_image_tokens: Annotated[
        int | None,
        Option(
            "The most tokens for one picture. If the model takes pictures of any size, a "
            "larger one is scaled down. With 0, the vision tower is not loaded. By default, "
            "4096.",
            ge=0,
            le=2**16,
        ),
    ] = None
    batch_invariant: Annotated[
        bool | None,
        Option(
            "Make replies on cuda and rocm identical under any load, which may be slower. On "
            "the CPU and WebGPU they always are. By default, on if the model allows it.",
            flags=("--batch-invariant/--no-batch-invariant",),
        ),
    ] = None
    gpu_layers: Annotated[
        int | None,
        Option(
            "Run this many layers on the GPU and the rest on the CPU. -1 puts all on the GPU. "
            "By default, as many as fit.",
            ge=-1,
            flags=("--gpu-layers", "--n-gpu-layers", "-ngl"),
        ),
    ] = None
    cpu_moe_layers: Annotated[
        int | None,
        Option(
            "With a GPU, keep the experts of the first N layers on the CPU.",
            ge=0,
            flags=("--cpu-moe-layers", "--n-cpu-moe", "-ncmoe"),
        ),
    ] = None
    cpu_moe: Annotated[bool, Option("With a GPU, keep the experts of all layers on the CPU.")] = (
        False
    )

    def asjson(self, *, with_secrets: bool = False) -> str:
        """Unless `with_secrets` is set, `***` stands for the credentials in URLs."""
        fields = dataclasses.asdict(self)
        if not with_secrets:
            fields |= {name: masked(fields[name]) for name in _URL_FIELDS}
        return json.dumps(fields, default=os.fspath)

    @staticmethod
    def from_json(json_str: str) -> "EngineConfig":
        try:
            return EngineConfig(**json.loads(json_str))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"This is not an EngineConfig: {error}") from None


def merge_arguments(config: EngineConfig | None, **arguments: str | None) -> EngineConfig:
    """A checked copy of `config`, holding the constructor's arguments too."""
    if not isinstance(config, EngineConfig | None):
        raise ConfigError(f"engine_config must be an EngineConfig, not {type(config).__name__}.")
    values = dict(vars(config or EngineConfig()))
    for name, argument in arguments.items():
        configured = values[name]
        if None not in (argument, configured) and argument != configured:
            raise ConfigError(
                f"{name} is {argument!r}, but engine_config.{name} is {configured!r}."
            )
        values[name] = configured if argument is None else argument
    values["mode"] = values["mode"] or "local"
    merged = EngineConfig(**validate(EngineConfig, values))
    check_together(merged)
    return merged


def check_together(config: EngineConfig, written_as: Callable[[str], str] = str) -> None:
    """Refuse options that contradict each other. `written_as` names a field as the user would."""

    def refuse(name: str, problem: str) -> NoReturn:
        raise OptionError(name, f"{written_as(name)} {problem}.")

    for name in _URL_FIELDS:
        if is_masked(getattr(config, name)):
            remedy = "Put them back, or save the settings with asjson(with_secrets=True)"
            refuse(name, f"has {MASK} in place of its credentials. {remedy}")

    mode, has_draft = config.speculative_mode, bool(config.additional_models)
    draft = written_as("additional_models")
    if mode in _MODES_WITH_MODEL and not has_draft:
        refuse("speculative_mode", f"{mode!r} needs a model: give {draft}")
    if mode in ("disable", "ngram", "mtp") and has_draft:
        refuse("speculative_mode", f"{mode!r} uses no draft model. Leave out either it or {draft}")

    if config.kv_cache_dir_size is not None and config.kv_cache_dir is None:
        refuse("kv_cache_dir_size", f"needs {written_as('kv_cache_dir')}")
    if config.prefix_cache_mode == "disable" and (tiers := tier_settings(config)):
        cause = f"{written_as('prefix_cache_mode')} is 'disable'"
        refuse(tiers[0], f"needs the prefix cache, and {cause}")

    shards, stages = written_as("tensor_parallel_shards"), written_as("pipeline_parallel_stages")
    if rank_count(config) > _MOST_RANKS:
        refuse("tensor_parallel_shards", f"times {stages} may be at most {_MOST_RANKS}")
    if config.tensor_parallel_address and rank_count(config) == 1:
        refuse("tensor_parallel_address", f"needs {shards} or {stages} above 1")
    if config.cpu_moe and config.cpu_moe_layers is not None:
        refuse(
            "cpu_moe", f"moves all experts. Leave out either it or {written_as('cpu_moe_layers')}"
        )
    if rank_count(config) > 1 and (split := split_settings(config)):
        refuse(split[0], f"needs one process. Leave out either it or {shards} and {stages}")
    if config.shard_draft_model and (config.tensor_parallel_shards or 1) == 1:
        refuse("shard_draft_model", f"needs {shards} above 1")
    if config.shard_draft_model and not has_draft:
        refuse("shard_draft_model", f"needs a draft model: give {draft}")


def options_without_effect(config: EngineConfig) -> Iterator[str]:
    """A warning for each option that is set, and that does nothing here."""
    for name, declared in options_of(EngineConfig).items():
        if declared.option.without_effect and getattr(config, name) is not None:
            yield f"{name} has no effect: {declared.option.without_effect}."
    for entry in config.additional_models:
        if isinstance(entry, list | tuple) and any(entry[1:]):
            yield "A draft model's library has no effect: models need no compiling."


def draft_model_of(config: EngineConfig) -> str | None:
    """The name or path of the draft model."""
    entries = config.additional_models
    return os.fspath(_first_of(entries[0])) if entries else None


def for_one_process(config: EngineConfig) -> EngineConfig:
    """A copy that starts no rank, and opens no cache tier outside the process."""
    return dataclasses.replace(
        config,
        tensor_parallel_shards=None,
        pipeline_parallel_stages=None,
        tensor_parallel_address=None,
        shard_draft_model=False,
        kv_cache_dir=None,
        kv_cache_dir_size=None,
        kv_cache_url=None,
    )


def rank_count(config: EngineConfig) -> int:
    return (config.tensor_parallel_shards or 1) * (config.pipeline_parallel_stages or 1)


def split_settings(config: EngineConfig) -> list[str]:
    """The names of the options that are set and that divide a model between a GPU and the CPU."""
    names = ("cpu_moe", "cpu_moe_layers", "gpu_layers")
    return [name for name in names if getattr(config, name) is not getattr(EngineConfig, name)]


def tier_settings(config: EngineConfig) -> list[str]:
    """The names of the options that are set and that add a tier below the KV cache."""
    return [name for name in _TIERS if getattr(config, name) is not None]
