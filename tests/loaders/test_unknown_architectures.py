"""A model that nothing runs is refused by name, before its weights are downloaded."""

import importlib.util
import json

import fsspec
import gguf
import pytest

from tokenmill import ModelLoadError
from tokenmill.loaders.sources import remote
from tokenmill.loading.checkpoints import locate_model

CONFIG = {"model_type": "falcon_h9", "architectures": ["FalconH9ForCausalLM"]}


@pytest.fixture
def refusal(monkeypatch):
    """Takes a source's files, and gives the error and the names of those that were copied."""
    system, copy, copied = fsspec.filesystem("memory"), remote._copy, []

    def record(pieces, system, path, target):
        copied.append(target.name)
        copy(pieces, system, path, target)

    def refuse(files, name=""):
        system.pipe({f"/unknown/{file}": content for file, content in files.items()})
        with pytest.raises(ModelLoadError) as caught:
            locate_model(f"memory://unknown/{name}")
        return str(caught.value), copied

    monkeypatch.setattr(remote, "_copy", record)
    yield refuse
    system.rm("/unknown", recursive=True)


@pytest.mark.parametrize(
    ("more", "is_installed", "remedy"),
    [
        ({}, False, "pip install 'tokenmill[transformers]'"),
        ({}, True, "pip install --upgrade tokenmill transformers"),
        ({"auto_map": {"AutoModel": "own.Model"}}, True, "trust_remote_code=True"),
    ],
)
def test_a_folder(refusal, monkeypatch, more, is_installed, remedy):
    if not is_installed:
        find = importlib.util.find_spec
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda name: None if name == "torch" else find(name)
        )
    files = {"config.json": json.dumps(CONFIG | more).encode(), "model.safetensors": b"weights"}
    message, copied = refusal(files)
    assert "FalconH9ForCausalLM (model_type 'falcon_h9')" in message
    assert remedy in message
    assert copied == ["config.json"]


@pytest.mark.parametrize("name", ["", "a.gguf"])
def test_a_gguf_file(refusal, tmp_path, name):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "falcon-h9")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    message, copied = refusal({"a.gguf": (tmp_path / "a.gguf").read_bytes()}, name)
    assert "'falcon-h9', which is not supported in GGUF" in message
    assert "original folder" in message
    assert copied == []
