"""States a model in llama.cpp's keys and tensor names, where those can hold it exactly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers.models import BPE

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import WeightSpec, unstacked
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.naming import GgufNaming
from tokenmill.loaders.gguf.settings import (
    EXPERT_KEYS,
    FORMAT_VERSION,
    VERSION_KEY,
    read_config,
    write_settings,
)
from tokenmill.loading.opened import OpenedModel
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import family_of, find_gguf_layout, plan_model
from tokenmill.models.rope import rope_settings


@dataclass(frozen=True)
class LlamaCppLayout:
    """What the file will say of a model."""

    architecture: str
    naming: GgufNaming
    metadata: dict[str, Any]
    rope_divisors: F32 | None
    """[rotated pairs], for a scaling of RoPE that GGUF's keys cannot state."""


def llama_cpp_layout(model: OpenedModel) -> LlamaCppLayout | None:
    """None unless the file's metadata, read back, gives the same operations."""
    checkpoint, plan = model.checkpoint, model.plan
    source = Config(checkpoint.config, checkpoint.config_origin)
    family = family_of(source)
    decoder = family.model(source)
    if family.converts_to is None or plan.task != "generate" or not isinstance(decoder, Decoder):
        return None
    if plan.images is not None or not isinstance(checkpoint.vocabulary.tokenizer.model, BPE):
        return None
    layout = find_gguf_layout(family.converts_to, checkpoint.config_origin)
    config = _full_config(decoder, plan, layout)
    naming = GgufNaming(layout, config)
    metadata = write_settings(config, checkpoint.generation_config, layout)

    shapes = {
        naming.stored_name(segment)[0]: stored_shape(spec, rows)
        for name, spec in plan.weights.items()
        for segment, rows in next(iter(unstacked({name: spec}).values())).segments.items()
    }
    header = Metadata(model.path, metadata | {VERSION_KEY: FORMAT_VERSION})
    written = plan_model(read_config(header, shapes, lambda name: [], layout))
    if _without_frequencies(written) != _without_frequencies(plan):
        return None

    own, wanted = _rotation(written), _rotation(plan)
    divisors = (np.array(own.frequencies) / wanted.frequencies).astype(np.float32)
    needs_divisors = not np.allclose(divisors, 1)
    if not np.isclose(own.scale, wanted.scale) or (needs_divisors and not layout.reads_rope_freqs):
        return None
    return LlamaCppLayout(
        layout.architecture, naming, metadata, divisors if needs_divisors else None
    )


def _without_frequencies(plan: ModelPlan) -> list[object]:
    return [op.out if isinstance(op, Rotation) else op for op in plan.programs["main"].ops]


def _rotation(plan: ModelPlan) -> Rotation:
    return next(op for op in plan.programs["main"].ops if isinstance(op, Rotation))


def _full_config(decoder: Decoder, plan: ModelPlan, layout: GgufLayout) -> dict[str, Any]:
    """The config with the family's defaults, and RoPE's scaling in a form that llama.cpp reads."""
    source, shape = decoder.config, decoder.shape
    kind, settings, theta = rope_settings(source)
    scaling: dict[str, Any] = {}
    if kind == "linear":
        scaling = {"rope_type": kind, "factor": settings.number("factor")}
    elif kind == "yarn":
        trained = settings.size("original_max_position_embeddings", decoder.window)
        scaling = {
            "rope_type": kind,
            "factor": settings.number("factor", decoder.window / trained),
            "original_max_position_embeddings": trained,
        }
    has_experts = any(spec.members for spec in plan.weights.values())
    numeric_keys = [key for key in layout.keys if isinstance(source.values.get(key), int | float)]
    return {
        "vocab_size": plan.vocabulary_size,
        "hidden_size": shape.hidden,
        "intermediate_size": source.size("intermediate_size"),
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "max_position_embeddings": plan.context_window,
        "rms_norm_eps": decoder.norms.epsilon,
        "rope_theta": theta,
        "rope_scaling": scaling,
        **{key: source.size(key) for key in EXPERT_KEYS if has_experts},
        **{key: source.number(key) for key in numeric_keys},
    }


def stored_shape(spec: WeightSpec, rows: int) -> tuple[int, ...]:
    """Of the file's tensor for a segment of so many rows."""
    return tuple(size for size in (spec.members, rows, spec.columns) if size is not None)
