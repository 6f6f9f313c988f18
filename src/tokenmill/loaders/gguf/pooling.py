"""How a GGUF file says that its model embeds, reranks or classifies."""

import logging
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.plan import DenseLayer, Pooling
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.header import Metadata

logger = logging.getLogger(__name__)

# By `pooling_type`. 0 is none, and then an encoder gives the mean.
_MODES: dict[int, Literal["first", "last", "mean"]] = {0: "mean", 1: "mean", 2: "first", 3: "last"}
_RANK = 4
_DENSE_LAYERS = ("dense_2", "dense_3")
_KEYS = (
    *("pooling_type", "attention.causal", "classifier.output_labels", "normalize_embeddings"),
    # The shapes of the dense layers' tensors say the same as these.
    *(f"{layer}_feat_{end}" for layer in _DENSE_LAYERS for end in ("in", "out")),
)
_HIDDEN_LAYER, _SCORES = "cls.weight", "cls.output.weight"


@dataclass(frozen=True)
class StatedPooling:
    pooling: Pooling | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """Further entries of the model's config."""
    keys: tuple[str, ...] = ()
    """The metadata keys that were read."""


def read_pooling(metadata: Metadata, arrays: ArrayCatalog, layout: GgufLayout) -> StatedPooling:
    prefix = f"{layout.architecture}."
    kind = metadata.get(prefix + "pooling_type", int) or 0
    if not kind and not layout.is_encoder:
        return StatedPooling()
    if kind not in (*_MODES, _RANK):
        raise ModelLoadError(
            f"{metadata.path} has the pooling_type {kind}, which is not supported. "
            "Use a model that pools by the mean, the first or the last token."
        )
    config: dict[str, Any] = {}
    is_causal = metadata.get(prefix + "attention.causal", bool)
    if layout.is_encoder and is_causal:
        raise damaged(metadata.path, f"{prefix}attention.causal is set for an encoder")
    if not layout.is_encoder:
        config["is_causal"] = is_causal
    arrays.skip("output.weight")
    # The converter gives an encoder's classifier no pooling type.
    if kind == _RANK or _SCORES in arrays:
        config |= _classifier_config(metadata, arrays, layout)
        pooling = Pooling("last", is_prompted="tokenizer.chat_template.rerank" in metadata.values)
        return StatedPooling(pooling, config, _KEYS)
    if layout.architecture == "bert" and _HIDDEN_LAYER in arrays:
        raise _incomplete_head(metadata)
    dense = tuple(
        DenseLayer(
            name, arrays.look(f"{name}.weight").shape[0], f"{name}.bias" in arrays, "identity"
        )
        for name in _DENSE_LAYERS
        if f"{name}.weight" in arrays
    )
    if layout.architecture == "gemma-embedding" and not dense:
        logger.warning(
            "%s lacks EmbeddingGemma's dense layers, so its vectors differ from the original's. "
            "llama.cpp's converter keeps them with --sentence-transformers-dense-modules.",
            metadata.path,
        )
    # Only Ollama's files say whether to normalize. llama.cpp's server always does.
    normalizes = metadata.get(prefix + "normalize_embeddings", bool) is not False
    return StatedPooling(Pooling(_MODES[kind], dense, normalizes=normalizes), config, _KEYS)


def _classifier_config(
    metadata: Metadata, arrays: ArrayCatalog, layout: GgufLayout
) -> dict[str, Any]:
    if _SCORES not in arrays or (layout.is_encoder and _HIDDEN_LAYER not in arrays):
        raise _incomplete_head(metadata)
    shape = arrays.look(_SCORES).shape
    count = shape[0] if len(shape) == 2 else 1
    key = f"{layout.architecture}.classifier.output_labels"
    labels = metadata.items(key, str, count) if key in metadata.values else []
    return {
        "architectures": ["ForSequenceClassification"],
        "num_labels": count,
        "id2label": {str(index): label for index, label in enumerate(labels)},
    }


def _incomplete_head(metadata: Metadata) -> ModelLoadError:
    return ModelLoadError(
        f"{metadata.path} lacks a layer of its classifier, so its scores would not be the model's. "
        "llama.cpp's converter drops BERT's pooler. Use the model's safetensors."
    )
