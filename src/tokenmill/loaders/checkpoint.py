"""A model as it is stored, in terms that are the same for every format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from tokenmill.ir.plan import Pooling
from tokenmill.loaders.tensors import TensorStore


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    named_tokens: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and so on, as chat templates use them."""
    chat_templates: Mapping[str, str]
    """By name; most models have only "default"."""
    end_tokens: frozenset[int]
    end_strings: tuple[str, ...] = ()
    chat_prefix: tuple[int, ...] = ()
    """Tokens that come before whatever the template writes."""


@dataclass(frozen=True)
class Checkpoint:
    container: str
    scheme: str | None
    """The stored quantization, where the files name one."""
    config: Mapping[str, Any]
    """As in transformers' config.json, whatever the format. So is `generation_config`."""
    generation_config: Mapping[str, Any]
    config_origin: str
    generation_origin: str
    vocabulary: Vocabulary
    tensors: TensorStore
    pooling: Pooling | None = None
    image_settings: Mapping[str, Any] = field(default_factory=dict)
    image_refusal: str | None = None
    """Why a GGUF model has no vision tower, as a clause for an error."""


def with_text_settings(config: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
    """A config.json with these settings for its text model, wherever it keeps that."""
    if isinstance(inner := config.get("text_config"), Mapping):
        return {**config, **settings, "text_config": {**inner, **settings}}
    return {**config, **settings}
