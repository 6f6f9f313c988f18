"""`tokenmill package`, and MLC LLM's ways to it and to `convert`."""

import hashlib
import json
import os
import shutil

import numpy as np
import pytest
import typer

from tests.support.c_library import Model
from tests.support.checkpoints import edit_json
from tests.support.commands import tokenmill
from tests.support.stored import answer
from tokenmill.cli.main import create_app
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.workbench.packaging import model as packaged

MANIFEST = "tokenmill-package.json"


def manifest_of(package):
    return json.loads((package / MANIFEST).read_text("utf-8"))


def content_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_the_help_gives_a_packages_own_defaults():
    flags = typer.main.get_command(create_app()).commands["package"].params
    helps = {flag.name: flag.help for flag in flags}
    assert f"By default, {packaged._CHUNK_TOKENS}." in helps["prefill_chunk_size"]
    assert f"up to {packaged._CONTEXT_TOKENS:,}" in helps["max_single_sequence_length"]


def test_the_manifest_lists_every_file_and_no_path_of_this_machine(tiny, package_of):
    package = package_of(tiny, "--target", "web", "-q", "q4", "--system", "Be brief.")
    manifest, files = manifest_of(package), content_of(package)
    assert not any(str(tiny.parent).encode() in content for content in files.values())
    del files[MANIFEST]
    assert manifest["files"] == {
        name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in files.items()
    }
    assert (manifest["chat"]["system"], manifest["chat"]["end_tokens"]) == ("Be brief.", [2])
    buffers = json.loads(files[manifest["webgpu"]["model"]])["buffers"]
    stream = b"".join(files[name] for name in manifest["webgpu"]["shards"])
    assert len(stream) == sum(own["size"] for own in buffers if own["has_content"])


def test_a_package_is_the_same_from_any_processor(family_folder, tiny, tmp_path, monkeypatch):
    for model in (tiny, family_folder("bert")):
        tokenmill("package", model, "-q", "q4", "-o", tmp_path / "own", "--force")
        with monkeypatch.context() as other:
            other.setattr("platform.machine", lambda: "aarch64")
            other.setenv("TOKENMILL_ISA", "portable")
            tokenmill("package", model, "-q", "q4", "-o", tmp_path / "other", "--force")
        assert content_of(tmp_path / "own") == content_of(tmp_path / "other")


def test_what_webgpu_lacks_is_named_and_left_to_webassembly(tiny, package_of, caplog):
    package = package_of(tiny, "--target", "web", "--kv-cache-dtype", "q8")
    assert manifest_of(package)["webgpu"] is None
    assert "WebGPU cannot run a q8 KV cache" in caplog.text


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("t5", r"target web cannot run T5.*'t5'.*encoder-decoder"),
        ("bert classes", "BertForSequenceClassification.*scores texts"),
    ],
)
def test_a_family_that_cannot_run_is_refused_by_name(family_folder, tmp_path, family, message):
    with pytest.raises(ModelLoadError, match=message):
        tokenmill("package", family_folder(family), "--target", "web", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_rule_that_the_runtime_lacks_is_refused(tiny_copy, tmp_path):
    edit_json(tiny_copy / "generation_config.json", no_repeat_ngram_size=3)
    with pytest.raises(ModelLoadError, match="sets no_repeat_ngram_size"):
        tokenmill("package", tiny_copy, "-o", tmp_path / "out")


def test_a_created_model_brings_its_settings(tiny, tmp_path):
    (tmp_path / "Modelfile").write_text(
        f"FROM {tiny}\nSYSTEM Arr.\nPARAMETER temperature 0.25\nPARAMETER num_ctx 64\n"
        "PARAMETER stop <|im_start|>\n"
    )
    tokenmill("create", "packaged-pirate", "-f", tmp_path / "Modelfile")
    tokenmill("package", "packaged-pirate", "-o", tmp_path / "out")
    tokenmill("rm", "packaged-pirate")
    chat = manifest_of(tmp_path / "out")["chat"]
    assert (chat["system"], chat["end_tokens"]) == ("Arr.", [1, 2])
    with Model(tmp_path / "out") as model:
        assert (model.info.sampling.temperature, model.info.context_tokens) == (0.25, 64)


def test_a_folder_of_other_files_is_never_written_to(tiny_copy):
    before = content_of(tiny_copy)
    with pytest.raises(ConfigError, match="holds other files"):
        tokenmill("package", tiny_copy, "-o", tiny_copy, "--force")
    with pytest.raises(ConfigError, match="is a file"):
        tokenmill("package", tiny_copy, "-o", tiny_copy / "config.json", "--force")
    assert content_of(tiny_copy) == before


def test_force_replaces_only_the_old_packages_own_files(tiny, package_of, tmp_path):
    output = shutil.copytree(package_of(tiny, "--target", "web"), tmp_path / "site")
    for path in (output / "notes.txt", tmp_path / "outside.txt"):
        path.write_text("mine")
    listed = manifest_of(output)["files"] | {"../outside.txt": {}}
    edit_json(output / MANIFEST, files=listed)
    (killed := output / ".tokenmill-partial-abc").mkdir()
    (killed / "weights-00000.bin").write_text("left by a killed run")
    os.utime(killed, (0, 0))
    with pytest.raises(ConfigError, match="--force replaces it"):
        tokenmill("package", tiny, "-o", output)
    tokenmill("package", tiny, "-o", output, "--force")
    assert content_of(output) == content_of(package_of(tiny)) | {"notes.txt": b"mine"}
    assert (tmp_path / "outside.txt").exists()

    (output / "webgpu.json").write_text("mine")
    before = content_of(output)
    with pytest.raises(ConfigError, match=r"webgpu\.json is in the way"):
        tokenmill("package", tiny, "--target", "web", "-o", output, "--force")
    assert content_of(output) == before


def test_a_failure_leaves_the_old_package_or_no_folder(tiny, package_of, tmp_path, monkeypatch):
    def full_disk(*arguments):
        yield np.zeros(64, np.uint8)
        raise OSError("No space left on device")

    old = shutil.copytree(package_of(tiny), tmp_path / "old")
    monkeypatch.setattr("tokenmill.workbench.packaging.model_bin.packed_pieces", full_disk)
    for output in (old, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            tokenmill("package", tiny, "-q", "q4", "-o", output, "--force")
    assert content_of(old) == content_of(package_of(tiny))
    assert list(tmp_path.iterdir()) == [old]


def write_mlc_config(folder, *models, encoding="utf-8"):
    text = json.dumps({"device": "android", "model_list": models})
    (folder / "mlc-package-config.json").write_text(text, encoding)


def test_mlcs_config_gives_a_package_for_each_model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = {"model": str(tiny), "estimated_vram_bytes": 3000000000, "bundle_weight": True}
    sizes = {"context_window_size": 96, "prefill_chunk_size": 32, "sliding_window_size": -1}
    models = (
        entry | {"model_id": "Tiny-1.5B-q4f16_1", "overrides": sizes},
        entry | {"model_id": "b"},
    )
    write_mlc_config(tmp_path, *models, encoding="utf-8-sig")
    tokenmill("package", "--mlc-llm-source-dir", "anywhere")
    for name, tokens in {"Tiny-1.5B-q4f16_1": 96, "b": 1024}.items():
        assert manifest_of(tmp_path / "dist" / "bundle" / name)["name"] == name
        with Model(tmp_path / "dist" / "bundle" / name) as model:
            assert model.info.context_tokens == tokens


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"model_id": "../up"}, r"model_list\.1\.model_id"),
        ({"model_id": "A"}, "'A' is given twice"),
        ({"overrides": {"context_window": 8}}, r"overrides\.context_window: Extra"),
        ({"overrides": {"context_window_size": 2048}}, "may be up to 1024"),
    ],
)
def test_a_mistake_in_mlcs_config_is_named_before_any_writing(tiny, tmp_path, second, message):
    entry = {"model": str(tiny), "model_id": "a"}
    write_mlc_config(tmp_path, entry, entry | {"model_id": "b"} | second)
    with pytest.raises(ConfigError, match=message):
        tokenmill("package", tmp_path / "mlc-package-config.json", "-o", tmp_path / "dist")
    assert not (tmp_path / "dist").exists()


@pytest.mark.parametrize("order", [1, -1])
def test_mlcs_two_commands_give_what_convert_does(wide, tmp_path, order, caplog):
    shared = "--quantization", "q4f16_1", "-o", tmp_path / "dist"
    commands = [
        ("convert_weight", wide, "--source", wide / "model.safetensors", "--device", "cpu"),
        ("gen_config", wide / "config.json", "--conv-template", "chatml", "--max-batch-size", 4),
    ]
    for command in commands[::order]:
        tokenmill(*command, *shared)
    assert "--overrides 'max_num_sequence=4'" in caplog.text
    tokenmill("convert", wide, "-q", "q4", "-o", converted := tmp_path / "model.gguf")
    with pytest.raises(ConfigError, match="holds another model or quantization"):
        tokenmill("convert_weight", wide, "-q", "q0f16", "-o", tmp_path / "dist")
    assert content_of(tmp_path / "dist") == {"model.gguf": converted.read_bytes()}
    assert answer(tmp_path / "dist") == answer(converted)
