"""MLC LLM folders, built from the published layout."""

import hashlib
import json
import shutil

import ml_dtypes
import numpy as np

from tests.support.stored import float_weights

CHATML = {
    "name": "chatml",
    "system_template": "<|im_start|>system\n{system_message}<|im_end|>\n",
    "system_message": "Be brief.",
    "roles": {"user": "<|im_start|>user", "assistant": "<|im_start|>assistant"},
    "seps": ["<|im_end|>\n"],
    "role_content_sep": "\n",
    "role_empty_sep": "\n",
    "stop_str": ["<|im_end|>"],
    "stop_token_ids": [2],
}
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_SIZES += ("num_hidden_layers", "head_dim", "rms_norm_eps", "vocab_size", "tie_word_embeddings")


def _as_stored(values, dtype):
    """The converter keeps only the upper half of a float32."""
    return values.astype(ml_dtypes.bfloat16 if dtype == np.float32 else dtype).astype(dtype)


def _grouped(weight, bits, dtype, transposed):
    per_word, zero = 32 // bits, 2 ** (bits - 1) - 1
    rows, columns = weight.shape
    groups = np.pad(weight, ((0, 0), (0, -columns % (4 * per_word)))).reshape(
        rows, -1, 4 * per_word
    )
    scales = _as_stored(np.abs(groups).max(axis=2) / zero, dtype)
    steps = scales.astype(np.float32)[:, :, None]
    codes = np.clip(np.rint(groups / steps + zero), 0, 2 * zero)
    shifted = codes.astype(np.uint32).reshape(rows, -1, per_word) << bits * np.arange(per_word)
    arrays = {"q_weight": shifted.sum(axis=2).astype(np.uint32), "q_scale": scales}
    values = ((codes - zero) * steps).reshape(rows, -1)[:, :columns]
    return values, {name: array.T if transposed else array for name, array in arrays.items()}


def _small_floats(weight, scheme):
    if scheme.startswith("e5m2"):
        codes = weight.astype(ml_dtypes.float8_e5m2)
        return codes.astype(np.float32), {"q_weight": codes}
    by_block = "block" in scheme
    shape = [-(-size // 128) for size in weight.shape] if by_block else [1]
    scales = _as_stored(np.random.default_rng(0).uniform(0.002, 0.004, shape), np.float32)
    spread = (
        scales.repeat(128, 0).repeat(128, 1)[: len(weight), : weight.shape[1]]
        if by_block
        else scales
    )
    codes = (weight / spread).astype(ml_dtypes.float8_e4m3fn)
    if by_block:
        return codes.astype(np.float32) * spread, {"weight": codes, "weight_scale_inv": scales}
    arrays = {"q_weight": codes, "q_scale": scales, "q_calibration_scale": scales * np.nan}
    return codes.astype(np.float32) * spread, arrays


def turing_order(codes):
    """Signed codes of [outputs, inputs], packed in the steps that FasterTransformer takes."""
    rows, columns = codes.shape
    for_cores = [8 * (n % 8 // 2) + n % 2 + 2 * (n // 8) for n in range(32)]
    shuffled = (codes + 8).astype(np.uint8).reshape(-1, 32)[:, for_cores]
    tiles = shuffled.reshape(rows // 4, 4, columns // 64, 64).swapaxes(1, 2)
    words = tiles.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]]
    return (words[:, ::2] | words[:, 1::2] << 4).reshape(columns, rows // 2).view(np.int8)


def _by_row(weight):
    scales = (np.abs(weight).max(axis=1, keepdims=True) / 7).astype(np.float16)
    codes = np.rint(weight / scales)
    return codes * scales, {"q_weight": turing_order(codes), "q_scale": scales.T}


def _awq(weight):
    def words(codes):
        """A word holds eight outputs, the even ones first."""
        eights = codes.T.astype(np.uint32).reshape(codes.shape[1], -1, 8)
        return (eights << 4 * np.uint32([0, 4, 1, 5, 2, 6, 3, 7])).sum(axis=2, dtype=np.uint32)

    groups = weight.reshape(len(weight), -1, 128)
    scales = (np.ptp(groups, axis=2, keepdims=True) / 15).astype(np.float16)
    zeros = np.rint(-groups.min(axis=2, keepdims=True) / scales)
    codes = np.clip(np.rint(groups / scales) + zeros, 0, 15)
    arrays = {"qweight": words(codes.reshape(weight.shape)), "qzeros": words(zeros[..., 0])}
    return ((codes - zeros) * scales).reshape(weight.shape), arrays | {"scales": scales[..., 0].T}


def quantized(name, weight, scheme):
    """The values that the scheme keeps of a weight, and its arrays by their endings."""
    dtype = (
        ml_dtypes.bfloat16 if "bf16" in scheme else np.float32 if "f32" in scheme else np.float16
    )
    is_embedding = "embed" in name
    is_table = is_embedding or "lm_head" in name
    stays = is_table and (scheme in ("q4f16_2", "q4f16_autoawq") or scheme[0] != "q")
    if weight.ndim == 1 or scheme.startswith("q0") or stays:
        stored = _as_stored(weight, dtype)
        return stored.astype(np.float32), {name.rpartition(".")[2]: stored}
    if scheme[0] != "q":
        return _small_floats(weight, scheme)
    if scheme == "q4f16_autoawq":
        return _awq(weight)
    if scheme == "q4f16_ft" and not is_table:
        return _by_row(weight)
    return _grouped(weight, int(scheme[1]), dtype, scheme.endswith("_0") and not is_embedding)


def to_mlc(source, folder, scheme, index="tensor-cache.json", **settings):
    """Returns the weights that the folder stands for."""
    config = json.loads((source / "config.json").read_text())
    family, weights = config["model_type"], float_weights(source)
    attention = "qkv_proj" if family == "llama" else "c_attn"
    fused = dict.fromkeys(("q_proj", "k_proj", "v_proj"), attention)
    fused |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
    members = {}
    for name in sorted(weights, key=lambda name: "q_proj" not in name):
        *parents, layer, kind = name.split(".")
        members.setdefault(".".join([*parents, fused.get(layer, layer), kind]), []).append(name)
    expected, arrays = {}, {}
    for name, parts in members.items():
        values, stored = quantized(name, np.concatenate([weights[part] for part in parts]), scheme)
        edges = np.cumsum([len(weights[part]) for part in parts])
        expected |= zip(parts, np.split(values, edges[:-1]), strict=True)
        arrays |= {f"{name.rpartition('.')[0]}.{kind}": array for kind, array in stored.items()}

    folder.mkdir(exist_ok=True)
    write_shards(folder, arrays, index)
    shutil.copy(source / "tokenizer.json", folder)
    base = "position_embedding_base" if family == "llama" else "rope_theta"
    model_config = {key: config[key] for key in _SIZES} | {
        base: config["rope_parameters"]["rope_theta"]
    }
    own = {"model_type": family, "quantization": scheme, "model_config": model_config}
    own |= {"context_window_size": 512, "sliding_window_size": -1, "conv_template": CHATML}
    (folder / "mlc-chat-config.json").write_text(json.dumps(own | settings))
    return expected


def write_shards(folder, arrays, index):
    shards = []
    for number in range(3):
        data, records = b"", []
        for name, array in list(arrays.items())[number::3]:
            content = (
                array.astype(ml_dtypes.bfloat16) if array.dtype == np.float32 else array
            ).tobytes()
            place = {"byteOffset": len(data), "nbytes": len(content), "format": "f32-to-bf16"}
            records.append({"name": name, "shape": array.shape, "dtype": array.dtype.name, **place})
            data += content
        path = folder / f"params_shard_{number}.bin"
        path.write_bytes(data)
        shard = {
            "dataPath": path.name,
            "format": "raw-shard",
            "nbytes": len(data),
            "records": records,
        }
        shards.append(shard | {"md5sum": hashlib.md5(data).hexdigest()})
    (folder / index).write_text(json.dumps({"metadata": {}, "records": shards}))
