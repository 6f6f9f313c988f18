"""GPTQ, AWQ and compressed-tensors checkpoints from their makers' code, and FP8 ones by layout.

Each function changes a float checkpoint in place, and returns the weights that it then stands for.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json
from tests.support.peers import packer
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


def to_compressed(folder, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.quantization.utils import calculate_qparams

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
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme)
        layer.weight_scale.data = scales.reshape(shape)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros.reshape(shape)
        rounded = library.fake_quantize(
            layer.weight, scales.reshape(shape), zeros.reshape(shape), scheme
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
