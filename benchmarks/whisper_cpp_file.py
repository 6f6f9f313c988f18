"""Writes a Whisper folder in whisper.cpp's own format, with Q8_0 or F16 matrices."""

import json
import re
import struct
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, quants
from safetensors.numpy import load_file

from tokenmill.text.byte_level import bytes_of_symbols

_MAGIC = 0x67676D6C
# The file's type, which for quantized ones includes the blocks' version, and its matrices' type.
_TYPES = {"q8": (2007, GGMLQuantizationType.Q8_0), "f16": (1, GGMLQuantizationType.F16)}
_SIZES = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"),
    "num_mel_bins",
)
_RENAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def write_whisper_cpp(folder: Path, precision: str, path: Path) -> None:
    config, settings, vocabulary = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "preprocessor_config", "vocab")
    )
    file_type, matrix_type = _TYPES[precision]
    filters = np.array(settings["mel_filters"], np.float32)
    with path.open("wb") as file:
        file.write(_integers(_MAGIC, *(config[key] for key in _SIZES), file_type))
        file.write(_integers(*filters.shape) + filters.tobytes())
        file.write(_integers(len(vocabulary)))
        for symbols in sorted(vocabulary, key=vocabulary.get):
            token = bytes_of_symbols(symbols)
            file.write(_integers(len(token)) + token)
        for name, values in load_file(folder / "model.safetensors").items():
            for pattern, replacement in _RENAMES.items():
                name = re.sub(pattern, replacement, name)
            kind = GGMLQuantizationType.F32
            if "conv" in name and values.ndim == 1:
                values = values[:, None]
            elif values.ndim > 1 and name.endswith("weight"):
                kind = GGMLQuantizationType.F16 if "conv" in name else matrix_type
            file.write(_integers(values.ndim, len(name), kind, *values.shape[::-1]) + name.encode())
            file.write(quants.quantize(values.astype(np.float32), kind).tobytes())


def _integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)
