"""Opens a checkpoint's files as a plan and a source of weights, without touching a device.

`load` does this for the target and its draft model, and the workbench for its tools.
"""

import logging
import os
from dataclasses import replace
from pathlib import Path

from tokenmill.config.models import checked_quantization
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.checkpoint import Checkpoint, with_text_settings
from tokenmill.loaders.huggingface.safetensors_files import is_adapter
from tokenmill.loaders.recognize import read_any_format
from tokenmill.loaders.sources.locate import locate, model_with_settings
from tokenmill.loaders.tied_head import differing_head
from tokenmill.loaders.weights import CheckpointWeights
from tokenmill.loading.architectures import ARCHITECTURE_CHECK
from tokenmill.loading.opened import OpenedModel
from tokenmill.models.config import Overrides
from tokenmill.models.family import find_gguf_layout, is_native, plan_model
from tokenmill.quant.recipes import RECIPES, Recipe
from tokenmill.system.tracked import TrackedNames

logger = logging.getLogger(__name__)


def locate_model(name: str, outline_in: Path | None = None) -> Path:
    """As `locate`, but a model that nothing here runs is refused before its weights are fetched."""
    return locate(name, outline_in, ARCHITECTURE_CHECK)


def read_checkpoint(path: Path) -> Checkpoint:
    if _is_adapter_folder(path):
        from tokenmill.loading.adapters import read_merged

        return read_merged(path, _open_base)
    return read_any_format(path, find_gguf_layout)


def with_projector(
    path: Path, checkpoint: Checkpoint, mmproj: str | os.PathLike[str] | None
) -> Checkpoint:
    """A GGUF model with the vision tower that `mmproj` names, or else with its own."""
    if path.is_dir() and mmproj is None:
        return checkpoint
    from tokenmill.loading.projectors import add_projector  # The gguf package is slow to import.

    def check(whole: Checkpoint) -> None:
        open_checkpoint(path, whole, None, Overrides())

    return add_projector(path, checkpoint, None if mmproj is None else os.fspath(mmproj), check)


def with_adapter(path: Path, base: Checkpoint, adapter: str) -> Checkpoint:
    """The model at `path` with the adapter merged into it, whichever base the adapter names."""
    from tokenmill.loading.adapters import merge

    folder = locate_model(adapter)
    if not _is_adapter_folder(folder):
        raise ModelLoadError(
            f"{adapter} is not the folder of a PEFT adapter. Adapters in GGUF files are not read."
        )
    return merge(folder, _open_native(str(path), path, base))


def _is_adapter_folder(path: Path) -> bool:
    return path.is_dir() and is_adapter(os.listdir(path))


def _open_base(name: str) -> OpenedModel:
    path = locate_model(name)
    if _is_adapter_folder(path):
        raise ModelLoadError(f"{name} is an adapter too.")
    return _open_native(name, path, read_checkpoint(path))


def _open_native(name: str, path: Path, checkpoint: Checkpoint) -> OpenedModel:
    if not is_native(checkpoint.config):
        raise ModelLoadError(f"{name} has no native kernels. Merge the adapter into it with PEFT.")
    return open_checkpoint(path, checkpoint, None, Overrides())


def open_model(
    name: str,
    quantization: str | None = None,
    with_tower: bool = False,
    mmproj: str | None = None,
    adapter: str | None = None,
) -> OpenedModel:
    """Opens a model's weights. Of a library model's settings, only adapter and projector apply.

    A GGUF model gets its projector, which `mmproj` may name, only if `with_tower` is set.
    """
    if quantization is not None:
        find_recipe(quantization)
    path = locate_model(name)
    checkpoint = read_checkpoint(path)
    settings = own.settings if (own := model_with_settings(name)) else {}
    if with_tower:
        stored = settings.get("mmproj") or settings.get("projector")  # The second is Ollama's.
        checkpoint = with_projector(path, checkpoint, mmproj or stored)
    if adapter := adapter or settings.get("adapter"):
        checkpoint = with_adapter(path, checkpoint, adapter)
    return open_checkpoint(path, checkpoint, quantization, Overrides())


def open_checkpoint(
    path: Path, checkpoint: Checkpoint, quantization: str | None, overrides: Overrides
) -> OpenedModel:
    recipe = None if quantization is None else find_recipe(quantization)
    names = TrackedNames(checkpoint.tensors.stored_names)
    overrides = replace(
        overrides,
        pooling=checkpoint.pooling,
        stored_tensors=names,
        image_settings=checkpoint.image_settings,
        image_origin=str(path / "preprocessor_config.json" if path.is_dir() else path),
        image_refusal=overrides.image_refusal or _image_refusal(checkpoint),
    )
    plan = plan_model(checkpoint.config, checkpoint.config_origin, overrides)
    if (head := differing_head(checkpoint.tensors, plan)) is not None:
        config = with_text_settings(checkpoint.config, tie_word_embeddings=False)
        checkpoint = replace(checkpoint, config=config)
        plan = plan_model(config, checkpoint.config_origin, overrides)
        if any(spec.copies for spec in plan.weights.values()):
            raise ModelLoadError(
                f"{head.origin} differs from the embedding, but this architecture ties the two."
            )
        logger.warning(
            "%s differs from the embedding, so it is used although tie_word_embeddings is true.",
            head.origin,
        )
    if checkpoint.image_refusal is not None:
        plan = replace(plan, image_refusal=checkpoint.image_refusal)
    if quantization is not None and quantization.lower() == checkpoint.scheme:
        recipe = None
    weights = CheckpointWeights(checkpoint.tensors, plan, recipe)
    return OpenedModel(path, checkpoint, plan, weights, frozenset(names.found))


def _image_refusal(checkpoint: Checkpoint) -> str | None:
    if {"vision_config", "img_processor"}.isdisjoint(checkpoint.config):  # The second is Phi-3's.
        return None
    if not checkpoint.tensors.has_vision_tower:
        return "its files hold no vision tower"
    if not checkpoint.image_settings:
        return "its preprocessor_config.json is missing"
    return None


def find_recipe(quantization: str) -> Recipe:
    return RECIPES[checked_quantization(quantization)]
