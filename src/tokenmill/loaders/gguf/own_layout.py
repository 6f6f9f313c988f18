"""GGUF files of the architecture "tokenmill", which can hold any model that has a plan.

Their tensors have the plan's names and shapes, and one key of JSON holds the model's settings.
"""

import json
import re
from collections.abc import Collection, Container
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter

from tokenmill.ir.plan import Pooling
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.checkpoint import Checkpoint, Vocabulary
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.loaders.gguf.decoding import stored_tensor
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.settings import OWN_LAYOUT_VERSION, VERSION_KEY
from tokenmill.loaders.gguf.vocabulary import WHOLE_KEY
from tokenmill.loaders.tensors import Shape, Tensor, TensorStore
from tokenmill.loaders.tokenizers.folder import parse_tokenizer
from tokenmill.quant.formats import FLOATS

ARCHITECTURE = "tokenmill"
SETTINGS_KEY = "tokenmill.model"
MTP_PREFIX = "mtp."
"""Comes before the names of an MTP head's tensors, which the model's own plan does not read."""


@dataclass(frozen=True)
class _Settings:
    """All of a `Checkpoint` but its tensors and its tokenizer. The field names are stored."""

    config: dict[str, Any]
    generation_config: dict[str, Any]
    image_settings: dict[str, Any]
    pooling: Pooling | None
    optional_tensors: list[str]
    """The source's tensors whose presence shaped the plan, by the source's names."""
    named_tokens: dict[str, str]
    chat_templates: dict[str, str]
    end_tokens: list[int]
    end_strings: tuple[str, ...]
    chat_prefix: tuple[int, ...]


def write_own_metadata(checkpoint: Checkpoint, optional_tensors: Collection[str]) -> dict[str, Any]:
    vocabulary = checkpoint.vocabulary
    settings = _Settings(
        config=dict(checkpoint.config),
        generation_config=dict(checkpoint.generation_config),
        image_settings=dict(checkpoint.image_settings),
        pooling=checkpoint.pooling,
        optional_tensors=sorted(optional_tensors),
        named_tokens=dict(vocabulary.named_tokens),
        chat_templates=dict(vocabulary.chat_templates),
        end_tokens=sorted(vocabulary.end_tokens),
        end_strings=vocabulary.end_strings,
        chat_prefix=vocabulary.chat_prefix,
    )
    return {
        VERSION_KEY: OWN_LAYOUT_VERSION,
        SETTINGS_KEY: json.dumps(asdict(settings)),
        WHOLE_KEY: vocabulary.tokenizer.to_str(),
    }


def read_own_layout(metadata: Metadata, arrays: ArrayCatalog) -> Checkpoint:
    text = metadata.require(SETTINGS_KEY, str)
    try:
        settings = TypeAdapter(_Settings).validate_python(json.loads(text))
    except (ValueError, RecursionError):
        raise damaged(metadata.path, f"{SETTINGS_KEY} does not describe a model") from None
    vocabulary = Vocabulary(
        tokenizer=parse_tokenizer(metadata.require(WHOLE_KEY, str), metadata.path),
        named_tokens=settings.named_tokens,
        chat_templates=settings.chat_templates,
        end_tokens=frozenset(settings.end_tokens),
        end_strings=settings.end_strings,
        chat_prefix=settings.chat_prefix,
    )
    return Checkpoint(
        container="GGUF",
        scheme=None,
        config=settings.config,
        generation_config=settings.generation_config,
        config_origin=str(metadata.path),
        generation_origin=str(metadata.path),
        vocabulary=vocabulary,
        tensors=_OwnStore(arrays, settings.optional_tensors),
        pooling=settings.pooling,
        image_settings=settings.image_settings,
    )


class _OwnStore(TensorStore):
    def __init__(self, arrays: ArrayCatalog, optional_tensors: list[str]) -> None:
        super().__init__(arrays)
        self._optional_tensors = optional_tensors

    @property
    def stored_names(self) -> Container[str]:
        return self._optional_tensors

    def tensor(self, name: str, shape: Shape) -> Tensor:
        stored, member = self._place(name) or self._place(MTP_PREFIX + name) or (name, None)
        array = self.arrays.take(stored, FLOATS if len(shape) == 1 else [*FLOATS, *BLOCK_TYPES])
        if member is not None:
            array = self.arrays.member(array, member)
        if array.shape != shape:
            raise self.arrays.misshapen(array, str(shape))
        return stored_tensor(array)

    def finish(self) -> None:
        self.arrays.skip_all(lambda name: name.startswith(MTP_PREFIX))

    def _place(self, name: str) -> tuple[str, int | None] | None:
        """A stack of experts is one tensor, with "{}" in its name for the expert's number."""
        for number in re.finditer(r"\d+", name):
            stack = name[: number.start()] + "{}" + name[number.end() :]
            if stack in self.arrays:
                return stack, int(number[0])
        return (name, None) if name in self.arrays else None
