"""Finds the head for multi-token prediction (MTP) that a checkpoint holds beside its model."""

from dataclasses import dataclass

from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.weights import CheckpointWeights
from tokenmill.loading.opened import OpenedModel
from tokenmill.models.config import Config, Overrides
from tokenmill.models.decoder import Decoder
from tokenmill.models.draft_heads import DraftHead, plan_mtp
from tokenmill.models.family import family_of


@dataclass(frozen=True)
class OpenedMtp:
    head: DraftHead
    weights: CheckpointWeights
    """Only the head's own."""


def has_mtp(checkpoint: Checkpoint) -> bool:
    """The tensors decide, since a config often announces a head that its files have dropped."""
    is_folder = checkpoint.container == "safetensors"
    marks = (".eh_proj.", "mtp.fc.") if is_folder else (".eh_proj.",)
    if not any(mark in array.name for array in checkpoint.tensors.arrays.all for mark in marks):
        return False
    return _untraced_model(checkpoint, None) is not None


def open_mtp(model: OpenedModel, target: ModelPlan, window: int | None = None) -> OpenedMtp:
    """Raises if a tensor of the head is missing or misshapen. `target` may have adapters.

    `window` is the context window that the options set, on which RoPE may depend.
    """
    decoder = _untraced_model(model.checkpoint, window)
    assert decoder is not None, "has_mtp comes first"
    head = plan_mtp(decoder, target)
    return OpenedMtp(head, model.weights.further(head.own_weights))


def _untraced_model(checkpoint: Checkpoint, window: int | None) -> Decoder | None:
    """None unless the family can run its head."""
    stored = checkpoint.tensors.stored_names
    overrides = Overrides(window, pooling=checkpoint.pooling, stored_tensors=stored)
    config = Config(checkpoint.config, checkpoint.config_origin, overrides)
    model = family_of(config).model(config)
    return model if isinstance(model, Decoder) and model.runs_mtp and not model.pooling else None
