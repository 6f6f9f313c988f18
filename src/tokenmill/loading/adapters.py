"""Adapters, as the model itself or beside their base."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.adapted import AdaptedWeights, attach_adapters
from tokenmill.loaders.checkpoint import Checkpoint, with_text_settings
from tokenmill.loaders.huggingface.peft import Adapter, AdapterConfig, with_adapter_settings
from tokenmill.loaders.huggingface.sentence_modules import read_pooling
from tokenmill.loaders.merged import MergedStore
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loading.opened import OpenedModel

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class AdaptedModel:
    plan: ModelPlan
    weights: AdaptedWeights
    checkpoints: Sequence[Checkpoint]
    """The base's checkpoint as each adapter's tokenizer, template and settings change it."""
    vocabulary_sizes: Sequence[int]
    """The base's, and then each adapter's. The plan has the largest."""


def read_merged(folder: Path, open_base: Callable[[str], OpenedModel]) -> Checkpoint:
    """The base model that the adapter in `folder` names, with the adapter merged into it."""
    name = _base_name(AdapterConfig(folder))
    try:
        base = open_base(name)
    except ModelLoadError as error:
        raise ModelLoadError(f"The base model of {folder} cannot be loaded: {error}") from error
    return merge(folder, base)


def merge(folder: Path, base: OpenedModel) -> Checkpoint:
    adapter = Adapter(folder, base.plan)
    checkpoint = _with_vocabulary_size(base, adapter.vocabulary_size, adapter)
    config = dict(checkpoint.config)
    if adapter.changes_tied_head:
        config = with_text_settings(config, tie_word_embeddings=False)
    labels = base.plan.classes.labels if base.plan.classes else ()
    if adapter.classes not in (None, len(labels)):
        config |= {"architectures": ["PeftModelForSequenceClassification"]}
        config |= {"num_labels": adapter.classes, "id2label": None}
    pooling, dense_arrays = read_pooling(folder)
    if dense_arrays:
        raise ModelLoadError(f"{folder} has dense modules. Merge the adapter with PEFT.")
    pooling = pooling or checkpoint.pooling
    checkpoint = replace(checkpoint, config=config, scheme=None, pooling=pooling)
    return with_adapter_settings(checkpoint, folder)


def attach(
    base: OpenedModel,
    folders: Sequence[Path],
    reopen: Callable[[Checkpoint], OpenedModel],
) -> AdaptedModel:
    """`reopen` opens the base again, if it needs rows for an adapter's tokens."""
    if base.plan.task != "generate" or base.plan.source is not None:
        raise ConfigError(
            "lora needs a decoder that generates text. Give the adapter as the model instead."
        )
    adapters = [Adapter(folder, base.plan) for folder in folders]
    sizes = [base.plan.vocabulary_size, *(adapter.vocabulary_size for adapter in adapters)]
    model = base if max(sizes) == sizes[0] else reopen(_with_vocabulary_size(base, max(sizes)))
    plan, weights = attach_adapters(model.plan, model.weights, adapters, sizes[0])
    checkpoints = [with_adapter_settings(base.checkpoint, adapter.folder) for adapter in adapters]
    return AdaptedModel(plan, weights, checkpoints, sizes)


def _with_vocabulary_size(
    base: OpenedModel, size: int, adapter: Adapter | None = None
) -> Checkpoint:
    checkpoint = base.checkpoint
    config = with_text_settings(checkpoint.config, vocab_size=size)
    if "padded_vocab_size" in config:  # ChatGLM's key.
        config["padded_vocab_size"] = size
    tensors = MergedStore(checkpoint.tensors, base.weights.stored_tensors(), adapter)
    return replace(checkpoint, config=config, tensors=tensors)


def _base_name(config: AdapterConfig) -> str:
    """An adapter's config is untrusted, so it may name a folder or a hub model, but no URL."""
    name, revision = config.values.get("base_model_name_or_path"), config.values.get("revision")
    remedy = "Load the base model by its own name, and give this adapter as lora."
    if not isinstance(name, str) or not (os.path.isdir(name) or _HUB_NAME.fullmatch(name)):
        raise ModelLoadError(
            f"{config.path}: the base model {without_secrets(repr(name))} is neither a folder nor "
            f"a Hub name such as org/name. {remedy}"
        )
    return name if os.path.isdir(name) or not revision else f"{name}@{revision}"
