"""Writes a model as a GGUF file."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tokenmill.api.opening import OpenedModel
from tokenmill.api.sampling_options import read_defaults
from tokenmill.contracts.errors import ConfigError
from tokenmill.ir.ops import Attention, Norm, Rotation
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.gguf.naming import stored_name, stored_rows
from tokenmill.loaders.gguf.settings import ROPE_DIVISORS, write_settings
from tokenmill.loaders.gguf.vocabulary_writer import write_vocabulary
from tokenmill.loaders.gguf.writer import OutputTensor, fitting_format, write_gguf
from tokenmill.loaders.weights import slabs
from tokenmill.models.config import Config
from tokenmill.models.rope import read_rope, rope_settings
from tokenmill.quant.formats import FLOATS, Format, Matrix

logger = logging.getLogger(__name__)

Op = TypeVar("Op")


_WRITTEN_AS = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}


def check_convertible(model: OpenedModel) -> None:
    checkpoint, plan = model.checkpoint, model.plan
    is_plain = plan.task == "generate" and [group.kind for group in plan.state] == ["full"]
    is_plain = is_plain and checkpoint.config["model_type"] in _WRITTEN_AS
    if not is_plain or _first(plan, Rotation).out.width != _first(plan, Attention).style.head_size:
        raise ConfigError(
            f"convert writes only the chat models of {', '.join(_WRITTEN_AS)}, without "
            "sliding windows or partial rotation. For others, "
            "`tokenmill compile` saves the quantized weights."
        )
    read_defaults(checkpoint.generation_config, checkpoint.generation_origin)


def convert(model: OpenedModel, format: Format, output: Path) -> None:
    checkpoint = model.checkpoint
    config, divisors = _full_config(model)
    tensors = list(_tensors(model, format, config))
    if divisors is not None:
        matrix = Matrix(FLOATS["f32"], divisors.astype(np.float32)[:, None])
        tensors.append(OutputTensor(ROPE_DIVISORS, (len(matrix),), matrix.format, lambda: [matrix]))
    metadata = write_settings(config, checkpoint.generation_config)
    metadata |= write_vocabulary(checkpoint.vocabulary, model.plan.vocabulary_size)
    write_gguf(output, config["model_type"], format, metadata, tensors)


def _tensors(model: OpenedModel, format: Format, config: dict[str, Any]) -> Iterator[OutputTensor]:
    substitutes: dict[int, Format] = {}
    for name, spec in model.plan.weights.items():
        own = FLOATS["f32"] if spec.columns is None else fitting_format(format, spec.columns)
        if spec.columns is not None and own != format:
            substitutes[spec.columns] = own
        for segment, tensor in zip(spec.segments, model.weights.segments(name, own), strict=True):
            yield OutputTensor(
                name=stored_name(segment)[0],
                shape=(tensor.rows,) if spec.columns is None else (tensor.rows, spec.columns),
                format=own,
                slabs=partial(slabs, [tensor], spec.columns or 1),
                row_places=stored_rows(config, stored_name(segment)[0], tensor.rows),
            )
    for columns, own in substitutes.items():
        logger.warning(
            "GGUF cannot hold rows of %d weights as %s, so those are written as %s.",
            *(columns, format.name, own.name),
        )


def _full_config(model: OpenedModel) -> tuple[dict[str, Any], Any]:
    """With the family's defaults filled in, and RoPE's scaling in a form that llama.cpp reads."""
    source = Config(model.checkpoint.config, model.checkpoint.config_origin)
    attention, rotation = _first(model.plan, Attention), _first(model.plan, Rotation)
    kind, settings, theta = rope_settings(source)
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config: dict[str, Any] = {name: source.size(name) for name in sizes} | {
        "model_type": _WRITTEN_AS[source.values["model_type"]],
        "vocab_size": model.plan.vocabulary_size,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.style.head_size,
        "max_position_embeddings": model.plan.context_window,
        "rms_norm_eps": _first(model.plan, Norm).epsilon,
        "rope_theta": theta,
        "rope_scaling": {},
    }
    if kind in ("linear", "yarn") and "factor" in settings:
        config["rope_scaling"] = {"rope_type": kind, "factor": settings.number("factor")}
    if kind == "yarn":
        window = source.size("max_position_embeddings", model.plan.context_window)
        key = "original_max_position_embeddings"
        config["rope_scaling"] |= {"rope_type": kind, key: settings.size(key, window)}
        config["rope_scaling"].setdefault("factor", window / settings.size(key, window))

    written = read_rope(Config(config), attention.style.head_size, model.plan.context_window)
    divisors = written.frequencies / np.array(rotation.frequencies)
    needs_divisors = not np.allclose(divisors, 1)
    if not np.isclose(written.scale, rotation.scale) or (
        needs_divisors and config["model_type"] != "llama"
    ):
        raise source.error("GGUF cannot hold these settings of RoPE. Run the model as it is")
    return config, divisors if needs_divisors else None


def _first(plan: ModelPlan, kind: type[Op]) -> Op:
    return next(op for op in plan.programs["main"].ops if isinstance(op, kind))
