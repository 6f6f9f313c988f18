"""Writes Q4_K_M files with random weights, as quantized blocks and so at the speed of the disk."""

import itertools
import math
import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks import llama_cpp

_END_TOKEN = "<|endoftext|>"
# The tokens of single bytes, and then the end token. The words follow.
_FIRST_WORD = 257
_SLAB_BLOCKS = 4096


@dataclass(frozen=True)
class Tensor:
    """Random values with this mean and standard deviation. The last axis is the inputs'."""

    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0


@dataclass(frozen=True)
class Model:
    """`metadata` has the keys without the architecture's prefix."""

    architecture: str
    metadata: Mapping[str, object]
    tensors: Mapping[str, Tensor]


def write(model: Model, target: Path) -> None:
    """The same model always gives the same bytes."""
    partial = target.with_suffix(".partial")
    types = _q4_k_m_types(model, partial)
    head = "output.weight" if "output.weight" in model.tensors else "token_embd.weight"
    generator = np.random.default_rng(0)
    _write_header(model, types, partial)
    with partial.open("ab") as file:
        for name, tensor in model.tensors.items():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            blocks = math.prod(tensor.shape) // gguf.GGML_QUANT_SIZES[types[name]][0]
            if name == head:
                # With logits of zero, greedy sampling picks no token that is part of a character.
                zeros = blocks // tensor.shape[0] * _FIRST_WORD
                file.write(bytes(zeros * gguf.GGML_QUANT_SIZES[types[name]][1]))
                blocks -= zeros
            for first in range(0, blocks, _SLAB_BLOCKS):
                count = min(_SLAB_BLOCKS, blocks - first)
                file.write(random_blocks(generator, types[name], count, tensor).data)
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
    partial.rename(target)


def random_blocks(
    generator: np.random.Generator, kind: Type, count: int, tensor: Tensor
) -> np.ndarray:
    """Random codes under scales that give the tensor's deviation. Quantized ones have mean 0."""
    if kind == Type.F32:
        return generator.normal(tensor.mean, tensor.deviation, count).astype(np.float32)
    size = gguf.GGML_QUANT_SIZES[kind][1]
    words = generator.bit_generator.random_raw(math.ceil(count * size / 8))
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    halves = blocks.view(np.float16)
    levels = 2 ** int(kind.name[1])
    step = tensor.deviation * math.sqrt(12) / levels
    if kind in (Type.Q4_K, Type.Q5_K):
        # Each group's 6-bit scale lies in 32..63, and its minimum is the same number.
        step /= 48
        halves[:, :2] = step, step * (levels - 1) / 2
        packed = blocks.view(np.uint32)
        packed[:, 1] = packed[:, 2] = packed[:, 1] | 0xA0A0A0A0
        packed[:, 3] = (packed[:, 3] & 0x0F0F0F0F) * 0x11
    elif kind == Type.Q6_K:
        # The groups' scales are random signed bytes.
        halves[:, -1] = step * math.sqrt(12) / 256
    elif kind in (Type.Q5_0, Type.Q8_0):
        halves[:, 0] = generator.choice([-step, step], count)
    else:
        raise ValueError(f"There are no random blocks of type {kind.name}.")
    return blocks


def _q4_k_m_types(model: Model, scratch: Path) -> dict[str, Type]:
    """Asks llama-quantize, in a dry run over a sparse file of floats."""
    types = dict.fromkeys(model.tensors, Type.F32)
    _write_header(model, types, scratch)
    sizes = [4 * math.prod(tensor.shape) for tensor in model.tensors.values()]
    with scratch.open("ab") as file:
        file.truncate(file.tell() + sum(sizes) + (len(sizes) + 1) * gguf.GGUF_DEFAULT_ALIGNMENT)
    command = [llama_cpp.tool("llama-quantize"), "--dry-run", scratch, "Q4_K_M"]
    log = llama_cpp.run(*command, with_log=True)
    choices = re.findall(r"\] (\S+) +- \[.*-> .* MiB \((\w+)\)", log)
    assert choices, f"llama-quantize named no types:\n{log[-2000:]}"
    return types | {name: Type[kind.upper()] for name, kind in choices}


def _write_header(model: Model, types: Mapping[str, Type], path: Path) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in model.metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        if kind == gguf.GGUFValueType.INT32:
            kind = gguf.GGUFValueType.UINT32
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    _add_vocabulary(writer, model.tensors["token_embd.weight"].shape[0])
    for name, tensor in model.tensors.items():
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, types[name])
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE, in which each word is a shorter one and a letter."""
    words = list(itertools.islice(_words(), size - _FIRST_WORD))
    kinds = [gguf.TokenType.NORMAL] * size
    kinds[_FIRST_WORD - 1] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*sorted(ByteLevel.alphabet()), _END_TOKEN, *words])
    writer.add_token_types(kinds)
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(_FIRST_WORD - 1)
    writer.add_eos_token_id(_FIRST_WORD - 1)
    writer.add_add_bos_token(False)


def _words() -> Iterator[str]:
    """All strings of letters, shortest first, after the byte-level symbol of a space."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield "Ġ" + "".join(letters)
