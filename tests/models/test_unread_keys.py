"""A key that changes the arithmetic is used or refused, and a harmless leftover stops nothing."""

import math
from pathlib import Path

import pytest

from tests.support.tiny_models import GROUPED, TEXT
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.settings import read_config
from tokenmill.models.family import find_gguf_layout, plan_model

LLAMA = GROUPED | {"model_type": "llama"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GGUF_SIZES = {"embedding_length": 96, "block_count": 2, "feed_forward_length": 80}
GGUF_SIZES |= {"attention.head_count": 4, "context_length": 256}
GGUF_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
USUAL_SCALE = 1 + 0.1 * math.log(4)


def plan_gguf(keys, architecture="qwen3", outer=None):
    values = {f"{architecture}.{key}": value for key, value in (GGUF_SIZES | keys).items()}
    metadata = Metadata(Path("model.gguf"), values | (outer or {}))
    layout = find_gguf_layout(architecture, "model.gguf")
    return plan_model(read_config(metadata, {"token_embd.weight": (400, 96)}, list, layout))


def rope_scale(plan):
    return next(op.scale for op in plan.programs["main"].ops if isinstance(op, Rotation))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"clip_qkv": 8}, "clip_qkv"),
        ({"scale_emb": 12}, "scale_emb"),
        ({"alibi": True}, "alibi"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": YARN | {"ramp": 2}}, "rope_scaling.ramp"),
        ({"rope_scaling": YARN | {"apply_yarn_scaling": False}}, "apply_yarn_scaling"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale"),
        ({"rope_parameters": {"rope_type": "dynamic", "alpha": 1e3}}, "rope_parameters.alpha"),
    ],
)
def test_an_unread_key_is_refused_by_name(change, name):
    with pytest.raises(ModelLoadError, match=name):
        plan_model(LLAMA | change)


def test_leftovers_change_nothing_and_are_not_mentioned(caplog):
    leftovers = {"unsloth_fixed": True, "unsloth_version": "2025.3", "is_llama_config": True}
    leftovers |= {"pretraining_tp": 2, "attention_dropout": 0.1, "initializer_range": 0.02}
    leftovers |= {"rope_interleaved": False, "clip_qkv": None, "logit_scale": 1.0}
    leftovers |= {"is_causal": True, "transformers.js_config": {"dtype": "q4"}}
    leftovers |= {"rope_scaling": {"type": "default", "rope_type": "default", "factor": 2.0}}
    leftovers |= {"max_window_layers": 28, "layer_types": ["full_attention"] * 2}
    assert plan_model(LLAMA | leftovers).programs == plan_model(LLAMA).programs
    assert not caplog.records


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_an_encoder_may_say_that_it_is_not_causal(model_type):
    config = TEXT | {"model_type": model_type}
    assert plan_model(config | {"is_causal": False}).programs == plan_model(config).programs


def test_another_familys_key_is_named_in_a_warning(caplog):
    assert plan_model(LLAMA | {"layer_norm_eps": 1e-5}).programs == plan_model(LLAMA).programs
    assert "does not use layer_norm_eps" in caplog.text


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.clamp_kqv", 8.0),
        ("attention.max_alibi_bias", 8.0),
        ("attention.sliding_window", 16),
        ("attention.rope_pattern", [True, False]),
        ("expert_weights_norm", False),
        ("rope.scaling.attn_factor", 1.2),
        ("a_key_of_next_year", 3),
    ],
)
def test_an_unread_gguf_key_is_refused_by_name(key, value):
    with pytest.raises(ModelLoadError, match=f"orion.{key}"):
        plan_gguf({key: value}, "orion")


def test_rotated_weights_are_refused():
    with pytest.raises(ModelLoadError, match=r"prism\.hadamard\.version"):
        plan_gguf({}, outer={"prism.hadamard.version": 1})


def test_gguf_keys_that_are_switched_off_pass():
    keys = {"attention.clamp_kqv": 0.0, "attention.causal": True, "logit_scale": 1.0}
    keys |= {"attention.rope_pattern": [True, True], "rope.freq_base_swa": 1e4, "vocab_size": 400}
    keys |= {"attention.sliding_window": 0, "vision.block_count": 27, "expert_group_count": 1}
    keys |= {"use_parallel_residual": True}  # As in Qwen1.5's files.
    assert plan_gguf(keys).programs == plan_gguf({}).programs


@pytest.mark.parametrize(
    ("settings", "keys", "scale"),
    [
        ({}, {}, USUAL_SCALE),
        ({"attn_factor": 0.8782}, {"yarn_attn_factor": 0.8782}, 1),
        ({"attn_factor": 1.5}, {"attn_factor": 1.5}, 1.5 * USUAL_SCALE),
        ({"attention_factor": 1.2}, {"yarn_attn_factor": 1.2}, 1.2),
        ({"mscale": 1.0, "mscale_all_dim": 1.0}, {"yarn_log_multiplier": 1.0}, 1),
    ],
)
def test_yarn_has_one_scale_in_both_containers(settings, keys, scale):
    folder = plan_model(LLAMA | {"rope_scaling": YARN | settings})
    file = plan_gguf(GGUF_YARN | {f"rope.scaling.{key}": value for key, value in keys.items()})
    assert [rope_scale(folder), rope_scale(file)] == pytest.approx([scale] * 2, abs=1e-4)
