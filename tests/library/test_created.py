"""`create` and `cp`, and the store that the real Ollama makes."""

import errno
import json
import os
import shutil
import subprocess

import pytest

from tests.api.test_lora import make_adapter
from tests.support.checkpoints import HELLO, quiet_engine
from tests.support.commands import tokenmill
from tests.support.faults import wait_until
from tests.support.namespaces import isolated
from tests.support.peers import ollama
from tests.support.stored import answer, assert_same_weights, loaded_weights
from tokenmill import BadRequestError, ModelLoadError
from tokenmill.catalog import library
from tokenmill.catalog.reading import read_model_file
from tokenmill.contracts.errors import LibraryError
from tokenmill.loading.checkpoints import open_model

SYSTEM = "You are a pirate."
MODELFILE = f'''FROM ./base.gguf
SYSTEM """{SYSTEM}"""
PARAMETER temperature 0
PARAMETER num_predict 5
PARAMETER num_ctx 128
PARAMETER stop "<stop>"
'''


def reply(model, messages=HELLO, **options):
    with quiet_engine(model) as engine:
        result = engine.chat.completions.create(messages=messages, **options)
        return result.choices, result.usage.prompt_tokens, engine.max_input_sequence_length


@pytest.fixture
def expected(q4):
    """The reply with the Modelfile's settings given by hand."""
    messages = [{"role": "system", "content": SYSTEM}, *HELLO]
    return *reply(q4, messages, temperature=0, max_tokens=5)[:2], 128


@pytest.fixture
def modelfile(user, q4):
    shutil.copy(q4, user / "base.gguf")
    (user / "Modelfile").write_text(MODELFILE)


def test_a_created_model_outlives_its_file_and_the_caches(modelfile, expected, user):
    assert tokenmill("create", "Pirate:latest") == "Created Pirate:latest.\n"
    (user / "base.gguf").unlink()
    shutil.rmtree(user / ".cache")
    (user / "pirate").mkdir()  # A folder of that name without a model does not hide it.
    assert reply("pirate") == expected
    assert f"SYSTEM {SYSTEM}" in tokenmill("show", "pirate", "--modelfile")
    shown = json.loads(tokenmill("show", "pirate", "--json"))
    assert (shown["settings"]["system"], shown["fit"]["context"]) == (SYSTEM, 128)


def test_a_modelfile_with_its_models_name_does_not_hide_it(modelfile, expected, user):
    (user / "Modelfile").rename("pirate")
    tokenmill("create", "pirate", "-f", "pirate")
    assert reply("pirate") == expected


@pytest.mark.parametrize("place", ["export.gguf", ".lmstudio/models/me/tuned/export.gguf"])
def test_the_next_export_over_a_file_changes_no_model(place, user, q4, gguf_files):
    export, q8 = user / place, gguf_files / "Tiny-Q8_0.gguf"
    export.parent.mkdir(parents=True, exist_ok=True)
    export.write_bytes(q4.read_bytes())
    first, twin = library.create("first", export, {}), library.create("twin", export, {})
    export.write_bytes(q8.read_bytes())
    assert library.create("second", export, {}).path.read_bytes() == q8.read_bytes()
    assert first.path.read_bytes() == q4.read_bytes()
    assert first.path.samefile(twin.path)


def test_a_copy_that_fails_leaves_the_earlier_model(q4, gguf_files, user, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    earlier = library.create("mine", q4, {})
    files = set(user.glob(".local/**/*"))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(LibraryError, match="cannot be copied .*No space left"):
        library.create("mine", gguf_files / "Tiny-Q8_0.gguf", {})
    assert (library.find("mine"), set(user.glob(".local/**/*"))) == (earlier, files)


def test_a_copied_folder_is_a_model_of_its_own(q4, user):
    original = library.create("mine", q4, {})
    folder = user / ".local/share/tokenmill/library"
    shutil.copytree(folder / "mine", folder / "backup")
    assert library.remove("backup", exact=True).name == "backup"
    assert library.list_models() == [original]


def test_a_draft_model_is_kept_too(q4, user):
    (user / "Modelfile").write_text(f"FROM {q4}\nDRAFT org/Tiny-GGUF:Q8_0\n")
    tokenmill("create", "quick")
    library.remove("org/Tiny-GGUF:Q8_0")
    (draft,) = library.entry_for(library.find("quick")).engine.additional_models
    assert os.path.isfile(draft)
    assert answer("quick") == answer(q4)


def test_the_callers_settings_win(modelfile, user):
    tokenmill("create", "pirate")
    with quiet_engine("pirate", max_single_sequence_length=64) as engine:
        assert engine.max_input_sequence_length == 64
    entry = {"model": "pirate", "defaults": {"max_tokens": 9}, "system": "Other."}
    (user / "models.json").write_text(json.dumps({"version": 1, "models": [entry]}))
    (entry,) = read_model_file(user / "models.json").models
    assert (entry.name, entry.system) == ("pirate", "Other.")
    assert entry.defaults == {"temperature": 0, "max_tokens": 9, "stop": ["<stop>"]}
    assert entry.load_options().config.max_single_sequence_length == 128


def test_a_model_made_from_itself_keeps_its_other_settings(modelfile, expected, user):
    tokenmill("create", "pirate", "--system", "A mistake.")
    (user / "base.gguf").unlink()
    assert "Replaced" in tokenmill("create", "PIRATE", "--from", "pirate", "--system", SYSTEM)
    assert reply("pirate") == expected
    assert len(list(user.glob(".local/share/tokenmill/library/*/files-*"))) == 1


@pytest.mark.parametrize("name", ["org/Wide", "org/Tiny-GGUF:Q8_0"])
def test_cp_and_rm_rename_a_model(name, hub):
    original, replies = library.pull(name), answer(name)
    tokenmill("cp", name, "team/mine:v2")
    assert "stay on the disk" in library.remove(name).note
    hub.repositories.clear()
    assert [model.name for model in library.list_models()] == ["team/mine:v2"]
    assert answer("team/mine:v2") == replies
    assert library.remove("team/mine:v2").freed >= original.size


def test_weights_on_another_disk_are_used_where_they_are(monkeypatch, capsys, q4):
    def other_disk(*paths):
        raise OSError("Invalid cross-device link")

    library.pull("org/Tiny-GGUF")
    monkeypatch.setattr(os, "link", other_disk)
    tokenmill("cp", "tiny", "mine")
    assert "cannot be linked" in capsys.readouterr().err
    with pytest.raises(LibraryError, match="mine needs the files"):
        library.remove("org/Tiny-GGUF")
    assert answer("mine") == answer(q4)


def test_an_adapter_is_kept_and_counts_wherever_the_weights_do(tiny, user):
    make_adapter(tiny, user / "adapter")
    tokenmill("create", "tuned", "--from", tiny, "--adapter", "adapter")
    replies, weights = answer(tiny, adapter=user / "adapter"), loaded_weights(user / "adapter")
    shutil.rmtree(user / "adapter")
    assert answer("tuned") == replies != answer(tiny)
    assert_same_weights(loaded_weights("tuned"), weights)


def test_cp_does_not_fail_a_load_that_is_under_way(modelfile, user):
    tokenmill("create", "pirate")
    arrays = open_model("pirate").checkpoint.tensors.arrays
    tokenmill("cp", "pirate", "other")
    arrays.require_unchanged()
    os.utime(library.find("other").path, (0, 0))
    with pytest.raises(ModelLoadError, match="changed while"):
        arrays.require_unchanged()


def test_what_is_refused_leaves_nothing_behind(q4, user):
    for name in ("", "../up", "/root", "a b", "a:b:c", ".hidden", "m.gguf", "x" * 201):
        with pytest.raises(LibraryError, match="cannot be a model's name"):
            library.create(name, q4, {})
    with pytest.raises(BadRequestError, match="defaults.temperature"):
        library.create("hot", q4, {"defaults": {"temperature": -1}})
    (user / "notes.txt").write_text("No model.")
    with pytest.raises(ModelLoadError, match="not a GGUF file"):
        library.create("notes", user / "notes.txt", {})
    assert not any(user.glob(".local/share/tokenmill/library/*/"))


def test_a_later_version_is_left_alone(q4, user, caplog):
    library.create("later", q4, {})
    (file,) = user.glob(".local/share/tokenmill/library/later/model.json")
    file.write_text('{"version": 2}')
    assert not library.list_models()
    assert "has version 2" in caplog.text
    with pytest.raises(ModelLoadError, match="Upgrade it"):
        answer("later")


def test_a_store_that_the_real_ollama_made(modelfile, expected, user, q4, monkeypatch):
    program = ollama()
    monkeypatch.setenv("OLLAMA_HOST", "127.0.0.1:11434")
    (user / "Long").write_text("FROM pirate\nPARAMETER num_ctx 999999\nPARAMETER mirostat 1\n")

    def succeeds(*arguments):
        return subprocess.run([program, *arguments], capture_output=True).returncode == 0

    with isolated(), subprocess.Popen([program, "serve"], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: succeeds("list"), 60)
            assert succeeds("create", "pirate")
            assert succeeds("create", "me/Long:v1", "-f", "Long")
        finally:
            server.terminate()
    (user / "base.gguf").unlink()
    store = {path: path.stat().st_mtime_ns for path in (user / ".ollama").rglob("*")}

    models = library.list_models()
    assert [model.name for model in models] == ["me/Long:v1", "pirate:latest"]
    assert {model.path.parent for model in models} == {user / ".ollama/models/blobs"}
    assert reply("pirate") == reply("registry.ollama.ai/library/Pirate:latest") == expected
    assert reply("long") == (*expected[:2], reply(q4, max_tokens=1)[2])
    with pytest.raises(LibraryError, match="`ollama rm pirate:latest`"):
        library.remove("pirate")
    assert store == {path: path.stat().st_mtime_ns for path in (user / ".ollama").rglob("*")}

    tokenmill("cp", "pirate", "mine")
    shutil.rmtree(user / ".ollama")
    assert reply("mine") == expected
