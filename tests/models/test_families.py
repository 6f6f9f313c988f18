"""Logits of tiny random checkpoints agree with transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import VOCABULARY, WINDOW, edit_json, edit_tensors, make_checkpoint
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tokenmill import ModelLoadError
from tokenmill.ir.weights import unstacked
from tokenmill.models.family import plan_model

# The cache keeps keys and values as half floats.
TOLERANCE = 5e-3
TRAINED = {"original_max_position_embeddings": 256}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
    | {"high_freq_factor": 4.0, **TRAINED},
    "yarn": {"rope_type": "yarn", "factor": 4.0, **TRAINED},
    "yarn tuned": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0, "beta_slow": 2.0}
    | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.7, **TRAINED},
    "yarn given": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.8, **TRAINED},
}


def assert_agrees(folder, length):
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, length).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    chunks_then_decoding = [19, length - 3, length - 2, length - 1]
    for device in ("reference", "cpu"):
        actual = logits_in_chunks(load_executor(folder, device), tokens, chunks_then_decoding)
        assert relative_error(actual, expected) < TOLERANCE, device


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("qwen2", {"shard_size": "60KB", "dtype": torch.float16, "num_key_value_heads": 6}),
        ("qwen3", {"attention_bias": True, "intermediate_size": 100}),
        ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 21}),
    ],
    ids=["tied bf16", "sharded f16", "biased", "sliding without RoPE"],
)
def test_variants_of_a_checkpoint(tmp_path, family, variant):
    assert_agrees(make_checkpoint(tmp_path, family, **variant), 50)


@pytest.mark.parametrize(
    ("scaling", "spelling"),
    [
        *((scaling, "rope_parameters") for scaling in SCALINGS),
        ("llama3", "rope_type"),
        ("yarn", "type"),
    ],
)
def test_rope_scaling_at_long_positions(tiny_copy, scaling, spelling):
    config = json.loads((tiny_copy / "config.json").read_text())
    del config["rope_parameters"]
    settings = dict(SCALINGS[scaling])
    if spelling == "rope_parameters":
        config["rope_parameters"] = settings | {"rope_theta": 5000.0}
    else:
        settings[spelling] = settings.pop("rope_type")
        config |= {"rope_scaling": settings, "rope_theta": 5000.0}
    (tiny_copy / "config.json").write_text(json.dumps(config))
    assert_agrees(tiny_copy, WINDOW)


def test_rope_settings_by_layer_type(tiny):
    config = json.loads((tiny / "config.json").read_text())
    flat = plan_model(config | {"rope_parameters": SCALINGS["linear"]})
    assert flat == plan_model(config | {"rope_parameters": {"full_attention": SCALINGS["linear"]}})
    assert flat != plan_model(config)


@pytest.mark.parametrize("is_old", [False, True])
def test_rope_settings_by_layer_type_at_long_positions(tmp_path, is_old):
    scaled, local = SCALINGS["linear"], {"rope_type": "default", "rope_theta": 300.0}
    by_type = {"full_attention": scaled | {"rope_theta": 5000.0}, "sliding_attention": local}
    layers = {"layer_types": list(by_type), "sliding_window": 100, "query_pre_attn_scalar": 400}
    make_checkpoint(tmp_path, "gemma3_text", rope_parameters=by_type, **layers)
    if is_old:
        config = json.loads((tmp_path / "config.json").read_text())
        del config["rope_parameters"]
        config |= {"rope_scaling": scaled, "rope_theta": 5000.0, "rope_local_base_freq": 300.0}
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert_agrees(tmp_path, WINDOW // 2)


@pytest.mark.parametrize("quantization", ["q8", "q4"])
def test_quantized_models_agree_with_the_reference(tiny, quantization):
    native, reference = (
        logits_in_chunks(load_executor(tiny, device, quantization), list(range(40)))
        for device in ("cpu", "reference")
    )
    assert relative_error(native, reference) < 0.06  # Activations are rounded to 8 bits.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"rope_scaling": {"type": "mystery", "factor": 2}}, "'mystery' is not supported"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling: factor is missing"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"hidden_size": "72"}, "hidden_size must be a positive whole number"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps must be a positive number"),
        (
            {"model_type": "mixtral", "num_experts_per_tok": 2}
            | {"num_hidden_layers": 4096, "num_local_experts": 4096},
            "16777216 experts; the limit is",
        ),
        (
            {"model_type": "granitemoe", "num_experts_per_tok": 3, "num_local_experts": 2},
            "num_experts_per_tok is 3, but there are 2 experts",
        ),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "a list of 2 zeros and ones"),
        ({"model_type": "rwkv5"}, "head_size 64 does not divide hidden_size 72"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"partial_rotary_factor": 0.3}, "7 values of a head of 24"),
    ],
)
def test_what_would_run_wrongly_is_refused(tiny_copy, changes, message):
    edit_json(tiny_copy / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=message):
        load_executor(tiny_copy)


def test_an_untied_t5_needs_its_head(family_folder, tmp_path):
    folder = shutil.copytree(family_folder("t5"), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight", None))
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(ModelLoadError, match="lacks the tensor lm_head.weight"):
        load_executor(folder)


def test_a_plan_of_qwen3_next_80b_has_few_weights():
    config = transformers.Qwen3NextConfig().to_dict()  # Its defaults are that model's.
    weights = plan_model(config).weights
    parameters = sum(spec.rows * (spec.columns or 1) for spec in unstacked(weights).values())
    assert round(parameters / 1e9) == 80
    assert len(weights) < 2000
