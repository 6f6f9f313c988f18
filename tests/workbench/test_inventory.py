import json
import os
import shutil

import pytest

from tests.support.checkpoints import SMOL
from tests.support.commands import tokenmill
from tests.support.puppet import tool_folder
from tests.support.stored import answer
from tokenmill import ModelLoadError
from tokenmill.backends.cpu import packed_cache, weights
from tokenmill.loading.checkpoints import open_model
from tokenmill.workbench.description import describe


@pytest.fixture(autouse=True)
def packed(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "home"))
    return lambda: sorted(tmp_path.glob("home/packed/*"))


def test_a_pulled_model_starts_without_packing(tiny, monkeypatch):
    assert "Packed q5 into" in tokenmill("pull", tiny, "-q", "q5")
    monkeypatch.delattr(weights, "jobs_of")
    assert answer(tiny, quantization="q5")


def test_packing_fails_if_nothing_can_be_saved(tiny, tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(ModelLoadError, match="cannot be saved"):
        tokenmill("pull", tiny)


def test_listing(smol_folder):
    (model,) = json.loads(tokenmill("list", SMOL, "--json"))["models"]
    weight_bytes = (smol_folder / "model.safetensors").stat().st_size
    assert weight_bytes < model["bytes"] < 1.05 * weight_bytes
    assert SMOL in tokenmill("list")


def test_inspecting(smol_folder):
    facts = json.loads(tokenmill("models", "inspect", SMOL, "-q", "q4", "--json"))
    assert (facts["parameters"], facts["context_window"]) == (134_515_008, 8192)
    assert (facts["bits_a_weight"], list(facts["weights_by_format"])) == (4.51, ["q4"])
    assert (facts["tool_format"], facts["reasoning"]) == ("generic", None)
    assert "bf16 100%" in tokenmill("models", "inspect", SMOL)


def test_inspecting_shows_the_formats_of_calls_and_thoughts(tiny, tmp_path):
    facts = describe(open_model(str(tool_folder(tiny, tmp_path / "m", "mistral_args")), None))
    assert facts["tool_format"] == "native"
    assert facts["tool_call"] == '[TOOL_CALLS]NAME[ARGS]{"KEY": "VALUE"}'
    assert facts["reasoning"] == "<think>THOUGHTS</think>"


def test_pruning(tiny, tiny_copy, tmp_path, packed):
    tokenmill("pull", tiny)
    (old,) = packed()
    os.utime(packed_cache.label_path(old), (0, 0))
    tokenmill("pull", tiny_copy, "-q", "q8")
    shutil.rmtree(tiny_copy)
    (old.parent / "v0-outdated.bin").write_text("a")
    archive = shutil.make_archive(tmp_path / "a", "zip", tiny.parent, tiny.name)
    tokenmill("pull", f"zip://{tiny.name}::file://{archive}", "-q", "q4")

    assert tokenmill("models", "prune").count("Removed") == 3
    assert "nothing to remove" in tokenmill("models", "prune")
    assert len(packed()) == 1
    assert tokenmill("models", "prune", "--all").count("Removed") == 2
    assert not packed()
    assert not any(tmp_path.glob("home/downloads/*"))


def test_pruning_spares_foreign_files_and_a_model_that_has_moved(tiny_copy, tmp_path):
    (tmp_path / "home/downloads/holiday").mkdir(parents=True)
    (tmp_path / "home/downloads/notes.txt").touch()
    tokenmill("pull", tiny_copy)
    tokenmill("pull", tiny_copy.rename(tmp_path / "moved"))
    assert "nothing to remove" in tokenmill("models", "prune")
    tokenmill("models", "prune", "--all")
    assert len(list(tmp_path.glob("home/downloads/*"))) == 2
