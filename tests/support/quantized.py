"""Quantized checkpoints from their makers' code, and FP8 ones by layout.

Each function changes a float checkpoint in place, and returns the weights that it then stands for.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json
from tests.support.peers import bitsandbytes, packer
from tests.support.stored import float_weights

UNQUANTIZED = "model.layers.1.self_attn.k_proj"


def _replace_layers(folder, pack, settings):
    expected = float_weights(folder)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for layer in [name[: -len(".weight")] for name in tensors if name.endswith("proj.weight")]:
        if layer != UNQUANTIZED:
            values, packed = pack(tensors.pop(f"{layer}.weight").float())
            expected[f"{layer}.weight"] = values.numpy()
            tensors |= {f"{layer}.{name}": t.contiguous() for name, t in packed.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return expected


def _on_grid(weight, bits, groups_of_inputs, symmetric):
    """A layer that holds rounded weights, with its scales and zero points as [outputs, groups]."""
    shape = len(weight), int(groups_of_inputs.max()) + 1
    middle = 2 ** (bits - 1)
    scales = ((torch.rand(shape) + 1) * 2 * weight.std() / middle).half().float()
    zeros = torch.full(shape, middle) + (0 if symmetric else torch.randint(-2, 3, shape))
    steps, points = scales[:, groups_of_inputs], zeros[:, groups_of_inputs]
    codes = ((weight / steps).round() + points).clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False).requires_grad_(False)
    layer.weight.data = (codes - points) * steps
    return layer, scales, zeros.float()


def to_gptq(folder, bits=4, group_size=128, desc_act=False, sym=False, checkpoint_format="gptq"):
    maker = packer("auto_gptq/nn_modules/qlinear/qlinear_cuda.py").QuantLinear

    def pack(weight):
        rows, columns = weight.shape
        places = torch.randperm(columns) if desc_act else torch.arange(columns)
        groups = (places // (columns if group_size < 0 else group_size)).int()
        layer, scales, zeros = _on_grid(weight, bits, groups, sym)
        packed = maker(bits, group_size, columns, rows, bias=False)
        packed.pack(layer, scales, zeros.clone(), groups)
        tensors = packed.state_dict() | {"scales": packed.scales.half()}
        if checkpoint_format == "gptq_v2":  # AutoGPTQ predates it: the points as they are.
            points = zeros.T.long().reshape(zeros.shape[1], -1, 32 // bits)
            tensors["qzeros"] = (points << torch.arange(0, 32, bits)).sum(2).int()
        return layer.weight.data, tensors

    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    settings |= {"quant_method": "gptq", "checkpoint_format": checkpoint_format}
    return _replace_layers(folder, pack, settings)


def to_awq(folder, version="gemm", group_size=128):
    maker = getattr(packer(f"awq/modules/linear/{version}.py"), f"WQLinear_{version.upper()}")

    def pack(weight):
        layer, *grid = _on_grid(weight, 4, torch.arange(weight.shape[1]) // group_size, False)
        scales, zeros = (part.T.contiguous() if version == "gemm" else part for part in grid)
        packed = maker.from_linear(layer, 4, group_size, scales=scales, zeros=zeros)
        return layer.weight.data, packed.state_dict()

    settings = {"bits": 4, "group_size": group_size, "version": version, "zero_point": True}
    return _replace_layers(folder, pack, settings | {"quant_method": "awq"})


def to_fp8(folder, dtype, block):
    """`block` is the rows and columns that share a scale, with None for all."""

    def pack(weight):
        height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
        scales = (torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) + 1) / 500
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(dtype)
        stored = {"weight_scale_inv": scales} if block[1] else {"weight_scale": scales.squeeze()}
        return codes.float() * spread, {"weight": codes, "input_scale": torch.ones(()), **stored}

    settings = {"quant_method": "fp8", "weight_block_size": list(block) if block[1] else None}
    return _replace_layers(folder, pack, settings)


def to_deepseek_v4(folder, scale_type):
    """FP8 attention and FP4 elsewhere, with e8m0 scales. transformers says what they stand for."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def pack(weight):
        rows, columns = weight.shape
        if 512 in weight.shape:
            codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            exponents = torch.randint(-8, -5, (rows, columns // 32))
        else:
            codes = (weight * 256).to(torch.float8_e4m3fn)
            exponents = torch.randint(-9, -7, (rows // 128, columns // 128))
        scales = exponents.float().exp2().to(scale_type)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return values, {"weight": codes, "scale": scales}

    return _replace_layers(folder, pack, {"quant_method": "fp8", "weight_block_size": [128, 128]})


@torch.compiler.set_stance("force_eager")  # The library would compile for half a minute.
def to_bitsandbytes(folder, kind, **options):
    library = bitsandbytes()

    def pack(weight):
        if kind == "int8":
            layer = library.nn.Linear8bitLt(*weight.T.shape, bias=False, has_fp16_weights=False)
            layer.weight = library.nn.Int8Params(weight, False, False).to("cpu")
            values = library.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        else:
            layer = library.nn.Linear4bit(*weight.T.shape, bias=False)
            layer.weight = library.nn.Params4bit(weight, quant_type=kind, **options).to("cpu")
            values = library.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        return values, layer.state_dict()

    return _replace_layers(folder, pack, {"quant_method": "bitsandbytes"})


def to_modelopt(folder):
    """ModelOpt's NVFP4 has compressed-tensors' bytes under other names, and the inverse scale."""
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = library.preset_name_to_scheme("NVFP4A16", ["Linear"])

    def pack(weight):
        groups, overall = weight.reshape(len(weight), -1, 16), generate_gparam(*weight.aminmax())
        scales, zeros = calculate_qparams(*groups.aminmax(dim=2), scheme.weights, overall)
        state = {"weight": weight, "weight_scale": scales, "weight_global_scale": overall}
        packed = NVFP4PackedCompressor.compress(state, scheme)
        return library.fake_quantize(weight, scales, zeros, scheme.weights, global_scale=overall), {
            "weight": packed["weight_packed"],
            "weight_scale": packed["weight_scale"],
            "weight_scale_2": 1 / overall[0],
            "input_scale": torch.tensor(0.5),
        }

    expected = _replace_layers(folder, pack, {})
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return expected


def to_compressed(folder, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.requires_grad_(False)
    config = library.QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=["lm_head", UNQUANTIZED]
    )
    library.apply_quantization_config(model, config)
    expected = float_weights(folder)
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        scheme, shape = layer.quantization_scheme.weights, layer.weight_scale.shape
        height, groups = shape if len(shape) == 2 else (1, 1)
        blocks = layer.weight.reshape(height, len(layer.weight) // height, groups, -1)
        overall = None
        if hasattr(layer, "weight_global_scale"):
            overall = generate_gparam(layer.weight.min(), layer.weight.max())
            layer.weight_global_scale.data = overall
        limits = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zeros = calculate_qparams(*limits, scheme, global_scale=overall)
        layer.weight_scale.data = scales.reshape(shape)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros.reshape(shape)
        rounded = library.fake_quantize(
            layer.weight, scales.reshape(shape), zeros.reshape(shape), scheme, global_scale=overall
        )
        expected[f"{name}.weight"] = rounded.numpy().copy()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {k: t.contiguous() for k, t in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(str(folder))
    assert json.loads((folder / "config.json").read_text())["quantization_config"]
    return expected
