"""GPTQ, AWQ, compressed-tensors, FP8, ModelOpt and bitsandbytes."""

import json
import shutil
from itertools import product

import pytest
import torch

from tests.support.checkpoints import WIDE, edit_json, edit_tensors, make_checkpoint
from tests.support.quantized import (
    to_awq,
    to_bitsandbytes,
    to_compressed,
    to_deepseek_v4,
    to_fp8,
    to_gptq,
    to_modelopt,
)
from tests.support.stored import (
    answer,
    assert_refused,
    assert_runs_as_stored,
    assert_same_weights,
    loaded_weights,
)

LAYER = "model.layers.0.mlp.down_proj"


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


@pytest.mark.parametrize("convention", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sym": True, "group_size": 32},
        {"desc_act": True},
        {"bits": 8, "desc_act": True},
        {"bits": 8, "group_size": -1},
    ],
    ids=str,
)
def test_gptq(wide_copy, options, convention):
    assert_runs_as_stored(wide_copy, to_gptq(wide_copy, **options, checkpoint_format=convention))


def test_gptq_as_it_was_first_published(wide_copy):
    expected = to_gptq(wide_copy)
    settings = {"bits": 4, "group_size": 128, "desc_act": False}
    (wide_copy / "quantize_config.json").write_text(json.dumps(settings))
    edit_json(wide_copy / "config.json", quantization_config=None)
    edit_tensors(wide_copy, lambda tensors: tensors.update({f"{LAYER}.bias": torch.zeros(256)}))
    (wide_copy / "model.safetensors").rename(wide_copy / "gptq_model-4bit-128g.safetensors")
    assert_same_weights(loaded_weights(wide_copy), expected)


def test_the_zero_convention_is_part_of_the_cache_key(wide_copy):
    to_gptq(wide_copy)
    before = answer(wide_copy)
    edit_settings(wide_copy, checkpoint_format="gptq_v2")
    assert answer(wide_copy) != before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"checkpoint_format": "gptq_v2"}, "qzeros holds zero points that contradict"),
        ({"checkpoint_format": "marlin"}, "config.json: the checkpoint_format 'marlin'"),
        ({"bits": 3}, "the bits '3' is not supported"),
        ({"quant_method": "hqq"}, "'hqq' is not supported. Use the unquantized"),
        ({"quant_method": "awq"}, r"qweight has the shape \(32, 256\), not"),
    ],
)
def test_settings_that_do_not_fit(wide_copy, changes, message):
    to_gptq(wide_copy, sym=True)
    edit_settings(wide_copy, **changes)
    assert_refused(wide_copy, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{LAYER}.g_idx"), "lacks the tensor .*g_idx"),
        (
            lambda t: t[f"{LAYER}.g_idx"][:9].fill_(99),
            "g_idx does not put 128 inputs into each group",
        ),
        (lambda t: t[f"{LAYER}.scales"][0].fill_(torch.inf), "not finite"),
        (lambda t: t.update({f"{LAYER}.bias": torch.ones(256)}), "unexpected tensor .*bias"),
    ],
)
def test_tensors_that_do_not_fit(wide_copy, edit, message):
    to_gptq(wide_copy, desc_act=True)
    edit_tensors(wide_copy, edit)
    assert_refused(wide_copy, message)


@pytest.mark.parametrize("version", ["gemm", "gemv"])
@pytest.mark.parametrize("group_size", [64, 128])
def test_awq(wide_copy, version, group_size):
    assert_runs_as_stored(wide_copy, to_awq(wide_copy, version, group_size))


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
def test_compressed_tensors(wide_copy, preset):
    assert_runs_as_stored(wide_copy, to_compressed(wide_copy, preset))


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4", "MXFP8"])
def test_compressed_small_floats(wide_copy, preset):
    # The library divides by NVFP4's global scale, and the kernels multiply by its inverse.
    tolerance = 2e-7 if preset == "NVFP4" else 0
    assert_runs_as_stored(wide_copy, to_compressed(wide_copy, preset), tolerance=tolerance)


def test_other_compressed_schemes_are_refused(wide_copy):
    to_compressed(wide_copy, "W2A16")
    assert_refused(wide_copy, "is not supported")


def test_modelopt(wide_copy):
    assert_runs_as_stored(wide_copy, to_modelopt(wide_copy), tolerance=2e-7)
    edit_tensors(wide_copy, lambda t: t[f"{LAYER}.weight_scale"].view(torch.uint8)[0].fill_(0x7F))
    assert_refused(wide_copy, "not finite")
    edit_tensors(wide_copy, lambda tensors: tensors.pop(f"{LAYER}.weight_scale_2"))
    assert_refused(wide_copy, "lacks the tensor .*weight_scale_2")
    edit_json(wide_copy / "hf_quant_config.json", quantization={"quant_algo": "W4A16_AWQ"})
    assert_refused(wide_copy, "hf_quant_config.json: the quant_algo 'W4A16_AWQ'")


@pytest.mark.parametrize("scale_type", [torch.float8_e8m0fnu, torch.float32], ids=str)
def test_fp4_and_fp8_as_deepseek_v4_has_them(wide_copy, scale_type):
    assert_runs_as_stored(wide_copy, to_deepseek_v4(wide_copy, scale_type))


def test_stacked_experts_as_transformers_saves_them(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    folder = make_checkpoint(tmp_path, "qwen3_moe", **WIDE | experts)
    expected = to_deepseek_v4(folder, torch.float8_e8m0fnu)

    def stack(tensors):
        for layer, (apart, whole) in product((0, 1), {"weight": "", "scale": "_scale_inv"}.items()):
            prefix = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}.{n}.{part}_proj.{apart}") for n in range(4)])
                for part in ("gate", "up", "down")
            )
            tensors[f"{prefix}.gate_up_proj{whole}"] = torch.cat([gate, up], dim=1)
            tensors[f"{prefix}.down_proj{whole}"] = down

    edit_tensors(folder, stack)
    assert_runs_as_stored(folder, expected)


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        ("nf4", {"compress_statistics": False}, 0.003),
        ("nf4", {"blocksize": 512, "quant_storage": torch.bfloat16}, 0.0035),
        ("fp4", {}, 0.0035),
        ("int8", {}, 2e-7),
    ],
    ids=str,
)
def test_bitsandbytes(wide_copy, kind, options, tolerance):
    expected = to_bitsandbytes(wide_copy, kind, **options)
    assert_runs_as_stored(wide_copy, expected, tolerance=tolerance)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (b"[1", "is not a JSON object"),
        (b'{"shape": [512, 256]}', "not that of 256 by 512 codes"),
        (b'{"shape": [256, 512], "blocksize": 0}', "has no valid blocksize"),
    ],
)
def test_a_bad_bitsandbytes_state_is_named(wide_copy, state, message):
    to_bitsandbytes(wide_copy, "nf4")
    name = f"{LAYER}.weight.quant_state.bitsandbytes__nf4"
    edit_tensors(wide_copy, lambda t: t.update({name: torch.tensor([*state], dtype=torch.uint8)}))
    assert_refused(wide_copy, message)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("block", [(None, None), (1, None), (128, 128), (48, 96)], ids=str)
def test_fp8(wide_copy, dtype, block):
    assert_runs_as_stored(wide_copy, to_fp8(wide_copy, dtype, block), growth=1.06)


def test_an_fp8_nan_is_not_taken_for_a_number(wide_copy):
    to_fp8(wide_copy, torch.float8_e4m3fn, (1, None))
    edit_tensors(wide_copy, lambda t: t[f"{LAYER}.weight"].view(torch.uint8)[0].fill_(0x7F))
    assert_refused(wide_copy, "not finite")


def test_quantizing_again_is_announced(wide_copy, caplog):
    expected = to_gptq(wide_copy, desc_act=True)[f"{LAYER}.weight"]
    again = loaded_weights(wide_copy, "q8")[f"{LAYER}.weight"]
    assert again == pytest.approx(expected, abs=0.003)
    assert "already quantized (GPTQ 4-bit)" in caplog.text


@pytest.mark.parametrize(("method", "leftover"), [("gptq", "bias"), ("fp8", "input_scale")])
def test_leftovers_are_passed_over_under_a_familys_own_names(
    family_folder, tmp_path, method, leftover
):
    source = family_folder("mixtral")
    folder = shutil.copytree(source, tmp_path / "model")
    name = f"model.layers.0.block_sparse_moe.experts.0.w1.{leftover}"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.zeros(1)}))
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    assert answer(folder) == answer(source)
