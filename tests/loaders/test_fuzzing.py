"""However a model's files are changed, it loads and runs, or is refused in one line."""

import json
import os
import shutil
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import quantized
from tests.support.checkpoints import WIDE, make_checkpoint
from tests.support.commands import tokenmill
from tests.support.mlc import to_mlc
from tests.support.stored import answer
from tests.support.tokenizers import train_sentence_piece
from tokenmill import BadRequestError, GenerationError, ModelLoadError
from tokenmill.loaders.gguf.header import read_header

ROUNDS = int(os.environ.get("TOKENMILL_FUZZ_ROUNDS", 30))
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    2**64,
    1e300,
    0.5,
    "",
    "a\n/..",
    [],
    [0],
    [[1]],
    {},
    {"a": 1},
]
SMALL = WIDE | {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}


def change_bytes(random, path, end=None):
    data = bytearray(path.read_bytes())
    end = end or len(data)
    # Settings lie at a header's start, and the list of tensors at its end.
    start, stop = random.choice([(0, end), (0, min(end, 900)), (max(0, end - 900), end)])
    for _ in range(random.randint(1, 3)):
        place = random.randrange(start, stop)
        piece = random.choice([b"\0", b"\x01", b"\x09", b"\xff", b"\xff" * 8, random.randbytes(1)])
        data[place : place + len(piece)] = piece
    path.write_bytes(data[: random.randrange(len(data))] if random.random() < 0.05 else data)


def change_json(random, path, key=None):
    whole = json.loads(path.read_text())
    parent, key = whole, key or random.choice(list(whole))
    while isinstance(parent[key], dict | list) and parent[key] and random.random() < 0.9:
        parent = parent[key]
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    if random.random() < 0.2:
        del parent[key]
    else:
        parent[key] = random.choice(ODD_VALUES)
    path.write_text(json.dumps(whole))


def change_tensor(random, path):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = random.choice(sorted(tensors))
    tensor = torch.atleast_1d(tensors.pop(name))
    noise = torch.randint(256, tensor.view(torch.uint8).shape, dtype=torch.uint8).view(tensor.dtype)
    shapes = [
        tensor.flatten(),
        tensor[:0],
        tensor[:1],
        tensor[None],
        tensor.transpose(0, -1),
        tensor.flatten()[0],
    ]
    types = [
        tensor.float().to(dtype) for dtype in (torch.int32, torch.int8, torch.float64, torch.half)
    ]
    if (changed := random.choice([None, noise, noise, *shapes, *types])) is not None:
        tensors[name] = changed.contiguous()
    save_file(tensors, path)


def change_layers(random, folder):
    weights, config = folder / "model.safetensors", folder / "config.json"
    random.choice(
        [
            lambda: change_tensor(random, weights),
            lambda: change_tensor(random, weights),
            lambda: change_json(random, config, "quantization_config"),
            lambda: change_json(random, config),
            lambda: change_bytes(
                random, weights, int.from_bytes(weights.read_bytes()[:8], "little")
            ),
        ]
    )()


def change_gguf(random, folder):
    path = folder / "model.gguf"
    change_bytes(random, path, min(array.offset for array in read_header(path)[1]))


def change_mlc(random, folder):
    name = random.choice(["mlc-chat-config.json", "tensor-cache.json"])
    keys = [None, "model_config", "conv_template"] if "config" in name else ["records"]
    change_json(random, folder / name, random.choice(keys))


def as_gguf(folder):
    tokenmill("convert", folder, "-q", "q4", "-o", folder / "model.gguf")
    (folder / "model.safetensors").unlink()


def as_pieces(folder):
    (folder / "tokenizer.json").unlink()
    train_sentence_piece(folder / "tokenizer.model")


READERS = {
    "gguf": (as_gguf, change_gguf),
    "mlc": (lambda f: to_mlc(shutil.copytree(f, f.with_name("float")), f, "q3f16_0"), change_mlc),
    "gptq": (lambda folder: quantized.to_gptq(folder, group_size=32, desc_act=True), change_layers),
    "awq": (lambda folder: quantized.to_awq(folder, "gemm", 64), change_layers),
    "awq gemv": (lambda folder: quantized.to_awq(folder, "gemv", 64), change_layers),
    "compressed": (lambda folder: quantized.to_compressed(folder, "W4A16_ASYM"), change_layers),
    "fp8": (lambda folder: quantized.to_fp8(folder, torch.float8_e4m3fn, (64, 64)), change_layers),
    "sentencepiece": (
        as_pieces,
        lambda random, folder: change_bytes(random, folder / "tokenizer.model"),
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_changed_files(tmp_path, monkeypatch, reader):
    make, change = READERS[reader]
    sound = make_checkpoint(tmp_path / "sound", **SMALL)
    make(sound)
    assert answer(sound)
    random, refusals = Random(reader), []
    for number in range(ROUNDS):
        folder = shutil.copytree(sound, tmp_path / f"round-{number}")
        monkeypatch.setenv("TOKENMILL_HOME", str(folder / "home"))
        change(random, folder)
        try:
            answer(folder, max_total_sequence_length=256)
        except ModelLoadError as error:
            refusals.append(str(error))
        except (GenerationError, BadRequestError):
            pass  # Weights that overflow, or a template that is no longer one.
        shutil.rmtree(folder)
    assert refusals
    assert [text for text in refusals if "\n" in text] == []
