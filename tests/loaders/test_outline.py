"""A model's outline is planned and sized exactly as the model is."""

import shutil

import pytest
from huggingface_hub import constants

from tests.support.checkpoints import SMOL, make_checkpoint
from tests.support.commands import tokenmill
from tests.support.mlc import to_mlc
from tests.support.quantized import to_gptq
from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.loaders.gguf.header import read_header
from tokenmill.loaders.sources import outline
from tokenmill.loaders.sources.locate import locate
from tokenmill.loading.checkpoints import open_model

ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 10000.0}


def described(path):
    model = open_model(str(path))
    return repr(model.plan), model.formats, WeightLayout(model.plan.weights, model.weights).size


def bytes_set(path):
    files = path.iterdir() if path.is_dir() else [path]
    return sum(len(data) - data.count(0) for data in (file.read_bytes() for file in files))


@pytest.mark.parametrize("kind", ["safetensors", "gptq", "mlc", "gguf"])
def test_at_a_url(kind, wide, tmp_path, monkeypatch):
    model = tmp_path / "model"
    if kind == "mlc":
        to_mlc(wide, model, "q4f16_1")
    elif kind == "gguf":
        source, model = make_checkpoint(model, rope_parameters=ROPE), tmp_path / "a.gguf"
        tokenmill("convert", source, "-q", "f16", "-o", model)
        header = min(array.offset for array in read_header(model)[1])
        monkeypatch.setattr(outline, "GGUF_HEADER_BYTES", header)
    else:
        shutil.copytree(wide, model)
    if kind == "gptq":
        to_gptq(model, desc_act=True, sym=True)
    copy = locate(f"local://{model}", outline_in=tmp_path / "outline")
    assert described(copy) == described(model)
    assert bytes_set(copy) < bytes_set(model) / 4


def test_on_the_hub(smol_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    copy = locate(SMOL, outline_in=tmp_path / "outline")
    assert described(copy) == described(smol_folder)
    assert sum(512 * file.stat().st_blocks for file in tmp_path.rglob("*")) < 5_000_000
