"""The engine's settings. The fields up to `verbose` are MLC LLM's."""

import dataclasses
import json
import logging
import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal, cast, get_args

from pydantic import ByteSize, TypeAdapter, ValidationError

from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.contracts.errors import ConfigError
from tokenmill.ir.ops import MOST_SINKS
from tokenmill.ir.state import CacheFormat

logger = logging.getLogger(__name__)

Mode = Literal["local", "interactive", "server"]


@dataclass
class EngineConfig:
    """Values left as None are inferred; `Engine.engine_config` has them filled in."""

    model: str | None = None
    model_lib: str | None = None
    additional_models: list[Any] = field(default_factory=list)
    mode: Mode | None = None
    tensor_parallel_shards: int | None = None
    pipeline_parallel_stages: int | None = None
    opt: str | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_page_size: int = PAGE_TOKENS
    max_num_sequence: int | None = None
    max_total_sequence_length: int | None = None
    max_single_sequence_length: int | None = None
    prefill_chunk_size: int | None = None
    sliding_window_size: int | None = None
    attention_sink_size: int | None = None
    max_history_size: int | None = None
    kv_state_kind: Literal["kv_cache", "rnn_state"] | None = None
    speculative_mode: str = "auto"
    spec_draft_length: int = 0
    spec_tree_width: int = 1
    prefix_cache_mode: Literal["radix", "disable"] = "radix"
    prefix_cache_max_num_recycling_seqs: int | None = None
    prefill_mode: Literal["hybrid", "chunked"] = "hybrid"
    verbose: bool = True
    kv_cache_dtype: CacheFormat = "f16"
    kv_cache_host_size: int | str | None = None
    kv_cache_dir: str | os.PathLike[str] | None = None
    kv_cache_dir_size: int | str | None = None
    kv_cache_url: str | None = field(default=None, repr=False)
    tensor_parallel_address: str | None = None
    shard_draft_model: bool = False

    def asjson(self, *, with_secrets: bool = False) -> str:
        """Unless `with_secrets` is set, `***` stands for the credentials in URLs."""
        fields = dataclasses.asdict(self)
        if not with_secrets:
            fields |= {name: _masked(fields[name]) for name in _URL_FIELDS}
        return json.dumps(fields, default=os.fspath)

    @staticmethod
    def from_json(json_str: str) -> "EngineConfig":
        try:
            return EngineConfig(**json.loads(json_str))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"This is not an EngineConfig: {error}") from None


_MODES_WITH_MODEL = ("small_draft", "eagle", "medusa")
_LONGEST_DRAFT = 32
_WIDEST_TREE = 16
_MOST_RANKS = 64
_TIERS = ("kv_cache_host_size", "kv_cache_dir", "kv_cache_url")
_URL_FIELDS = ("model", "additional_models", "kv_cache_url")
_MASK = "***"
# In each pattern, the secret follows the first group.
_CREDENTIALS = (
    r"([?&]\w*password=)[^&]*",  # Redis takes a password in the query too.
    r"(rediss?://[^:]*:).*(?=@)",  # Its password may hold a slash that nobody escaped.
    r"(://[^/:@]*:)[^/]*(?=@)",  # A user's password.
    r"(https?://)[^/:]*(?=@)",  # A token in the user's place.
    r"(https?://[^?]*\?).*",  # The query of a signed URL.
)
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "mode": get_args(Mode),
    "shard_draft_model": (False, True),
    "kv_cache_page_size": (PAGE_TOKENS,),
    "kv_state_kind": (None, "kv_cache", "rnn_state"),
    "speculative_mode": ("auto", "disable", "ngram", *_MODES_WITH_MODEL),
    "prefix_cache_mode": ("radix", "disable"),
    "prefill_mode": ("hybrid", "chunked"),
}
_SMALLEST_VALUES = {
    "tensor_parallel_shards": 1,
    "pipeline_parallel_stages": 1,
    "max_num_sequence": 1,
    "max_total_sequence_length": 2,
    "max_single_sequence_length": 2,
    "prefill_chunk_size": 1,
    "prefix_cache_max_num_recycling_seqs": -1,
    "sliding_window_size": -1,
    "attention_sink_size": -1,
}
_WITHOUT_EFFECT = {
    "model_lib": "models need no compiling",
    "opt": "models need no compiling",
    "max_history_size": "recurrent state is saved as memory allows",
}


def merge_arguments(config: EngineConfig | None, **arguments: str | None) -> EngineConfig:
    """A checked copy of `config`, holding the constructor's arguments too."""
    if not isinstance(config, EngineConfig | None):
        raise ConfigError(f"engine_config must be an EngineConfig, not {type(config).__name__}.")
    merged = dataclasses.replace(config or EngineConfig())
    for name, argument in arguments.items():
        configured = getattr(merged, name)
        if None not in (argument, configured) and argument != configured:
            raise ConfigError(
                f"{name} is {argument!r}, but engine_config.{name} is {configured!r}."
            )
        setattr(merged, name, configured if argument is None else argument)
    merged.mode = merged.mode or "local"
    _check(merged)
    return merged


def checked_cache_format(name: object) -> CacheFormat:
    if name not in get_args(CacheFormat):
        raise ConfigError(
            f"kv_cache_dtype must be {' or '.join(get_args(CacheFormat))}, not {name!r}."
        )
    return cast(CacheFormat, name)


def size_in_bytes(config: EngineConfig, name: str) -> int | None:
    return read_size(getattr(config, name), name)


def read_size(value: object, name: str) -> int | None:
    if value is None:
        return None
    try:
        size = TypeAdapter(ByteSize).validate_python(value) if type(value) in (int, str) else 0
    except ValidationError:
        size = 0
    if size <= 0:
        raise ConfigError(f"{name} must be a size such as '20GB', or of bytes, not {value!r}.")
    return int(size)


def rank_count(config: EngineConfig) -> int:
    return (config.tensor_parallel_shards or 1) * (config.pipeline_parallel_stages or 1)


def tier_settings(config: EngineConfig) -> list[str]:
    """The names of those that are set."""
    return [name for name in _TIERS if getattr(config, name) is not None]


def _masked(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    if isinstance(value, str):
        for pattern in _CREDENTIALS:
            value = re.sub(pattern, rf"\1{_MASK}", value)
    return value


def _is_masked(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_masked, value))
    return isinstance(value, str) and "://" in value and _MASK in value and _masked(value) == value


def _check(config: EngineConfig) -> None:
    for name in _URL_FIELDS:
        if _is_masked(getattr(config, name)):
            raise ConfigError(
                f"{name} has {_MASK} in place of its credentials. "
                "Put them back, or save the settings with asjson(with_secrets=True)."
            )
    checked_cache_format(config.kv_cache_dtype)
    for name, allowed in _ALLOWED_VALUES.items():
        if (value := getattr(config, name)) not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise ConfigError(f"{name}={value!r} is not supported; it must be {choices}.")
    for name, smallest in _SMALLEST_VALUES.items():
        value = getattr(config, name)
        if value is not None and (type(value) is not int or value < smallest):
            raise ConfigError(f"{name} must be a whole number from {smallest} up, not {value!r}.")
    if (config.attention_sink_size or 0) > MOST_SINKS:
        raise ConfigError(f"attention_sink_size may be at most {MOST_SINKS}.")
    if config.sliding_window_size == 0 or (config.sliding_window_size or 0) >= 2**31:
        raise ConfigError(
            "sliding_window_size must be a number of tokens, or -1 for the model's own."
        )
    share = config.gpu_memory_utilization
    if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
        raise ConfigError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}.")
    _check_speculation(config)
    _check_tiers(config)
    _check_ranks(config)


def warn_of_idle_settings(config: EngineConfig) -> None:
    for name, reason in _WITHOUT_EFFECT.items():
        if getattr(config, name) is not None:
            logger.warning("%s has no effect: %s.", name, reason)
    for entry in config.additional_models:
        if isinstance(entry, list | tuple) and any(entry[1:]):
            logger.warning("A draft model's library has no effect: models need no compiling.")


def _check_speculation(config: EngineConfig) -> None:
    mode, models = config.speculative_mode, config.additional_models
    length, width = config.spec_draft_length, config.spec_tree_width
    if not isinstance(models, list | tuple) or len(models) > 1:
        raise ConfigError(f"additional_models must list at most one draft model, not {models!r}.")
    for entry in models:
        name = entry[0] if isinstance(entry, list | tuple) and entry else entry
        if not isinstance(name, str | os.PathLike):
            raise ConfigError(f"additional_models takes a model's name or path, not {entry!r}.")
    if mode in _MODES_WITH_MODEL and not models:
        raise ConfigError(
            f"speculative_mode={mode!r} needs a model: give --draft-model or additional_models."
        )
    if mode in ("disable", "ngram") and models:
        raise ConfigError(f"speculative_mode={mode!r} uses no draft model. Leave one of them out.")
    if type(length) is not int or not 0 <= length <= _LONGEST_DRAFT:
        raise ConfigError(f"spec_draft_length must be from 0 to {_LONGEST_DRAFT}, not {length!r}.")
    if type(width) is not int or not 1 <= width <= _WIDEST_TREE:
        raise ConfigError(f"spec_tree_width must be from 1 to {_WIDEST_TREE}, not {width!r}.")


def _check_ranks(config: EngineConfig) -> None:
    if rank_count(config) > _MOST_RANKS:
        raise ConfigError(
            f"tensor_parallel_shards times pipeline_parallel_stages may be at most {_MOST_RANKS}."
        )
    if config.tensor_parallel_address and rank_count(config) == 1:
        raise ConfigError(
            "tensor_parallel_address needs tensor_parallel_shards or pipeline_parallel_stages "
            "above 1."
        )
    if config.shard_draft_model and (config.tensor_parallel_shards or 1) == 1:
        raise ConfigError("shard_draft_model needs tensor_parallel_shards above 1.")
    if config.shard_draft_model and not config.additional_models:
        raise ConfigError("shard_draft_model needs a draft model.")


def _check_tiers(config: EngineConfig) -> None:
    for name in ("kv_cache_host_size", "kv_cache_dir_size"):
        size_in_bytes(config, name)
    for name, kind in (("kv_cache_dir", (str, os.PathLike)), ("kv_cache_url", (str,))):
        if (value := getattr(config, name)) is not None and not (isinstance(value, kind) and value):
            raise ConfigError(f"{name} must be text that is not empty.")
    if config.kv_cache_dir_size is not None and config.kv_cache_dir is None:
        raise ConfigError("kv_cache_dir_size needs kv_cache_dir.")
    if config.prefix_cache_mode == "disable" and (named := tier_settings(config)):
        raise ConfigError(f"{named[0]} needs the prefix cache, and prefix_cache_mode is 'disable'.")
