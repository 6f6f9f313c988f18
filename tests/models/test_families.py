"""Logits of tiny random checkpoints agree with transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import VOCABULARY, WINDOW, edit_json, make_checkpoint
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tokenmill import ModelLoadError
from tokenmill.models.registry import plan_model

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


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"tie_word_embeddings": True, "dtype": torch.bfloat16},
        {"shard_size": "60KB", "dtype": torch.float16, "num_key_value_heads": 6},
        {"attention_bias": True, "mlp_bias": True, "intermediate_size": 100},
    ],
    ids=["plain", "tied bf16", "sharded f16", "biased"],
)
def test_family(tmp_path, family, variant):
    assert_agrees(make_checkpoint(tmp_path, family, **variant), 50)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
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
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"partial_rotary_factor": 0.3}, "7 values of a head of 24"),
    ],
)
def test_what_would_run_wrongly_is_refused(tiny_copy, changes, message):
    edit_json(tiny_copy / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=message):
        load_executor(tiny_copy)
