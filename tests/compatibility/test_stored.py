"""What a release has stored. The samples are never changed, and their weights are random."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support.checkpoints import HELLO, quiet_engine
from tests.support.commands import tokenmill
from tokenmill.backends.cpu import packed_cache
from tokenmill.catalog import library
from tokenmill.catalog.reading import read_model_file
from tokenmill.cli.chat_input import _history
from tokenmill.engine.tiers import store
from tokenmill.loaders.sources import downloads, modelscope
from tokenmill.loaders.sources.hub import HubRecord

SAMPLES = Path(__file__).parent / "samples"
CONVERTED = SAMPLES / "converted-v1.gguf"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("version", [1, 2])
def test_a_converted_model_gives_its_reply_with_its_own_defaults(version):
    expected = json.loads((SAMPLES / f"converted-v{version}.json").read_text())
    with quiet_engine(SAMPLES / f"converted-v{version}.gguf", device="cpu") as engine:
        assert engine.conv_template.encode(HELLO) == expected["prompt"]
        (choice,) = engine.chat.completions.create(messages=HELLO, logprobs=True).choices
    assert choice.message.content == expected["reply"]
    logprobs = [token.logprob for token in choice.logprobs.content]
    np.testing.assert_allclose(logprobs, expected["logprobs"], atol=0.05)


def assert_holds(read, written):
    for key, value in written.items():
        if isinstance(value, dict):
            assert_holds(read[key], value)
        else:
            assert read[key] == value, key


def test_a_model_file_keeps_every_value():
    path = SAMPLES / "models-v1.yaml"
    file, (_, chat, large) = read_model_file(path, ()), yaml.safe_load(path.read_text())["models"]
    assert (file.memory_budget, file.idle_seconds) == (8 * 10**9, "never")
    assert (file.models[0].name, file.models[0].model) == ("org/short", "org/short")
    assert_holds(file.models[1].model_dump(mode="json"), chat | {"model": str(CONVERTED)})
    assert_holds(file.models[2].model_dump(mode="json"), large | {"memory": 16 * 10**9})


def test_a_created_model_keeps_its_name_its_files_and_its_settings(home, monkeypatch):
    monkeypatch.setenv("TOKENMILL_DATA_HOME", str(home / "data"))
    (written,) = json.loads((SAMPLES / "library-v1.json").read_text())["models"]
    folder = home / "data" / "library" / "team%2Fpirate%3Av2"
    weights = folder / written["model"]
    weights.parent.mkdir(parents=True)
    shutil.copy(CONVERTED, weights)
    shutil.copy(SAMPLES / "library-v1.json", folder / "model.json")

    assert "Team/Pirate:v2" in tokenmill("list")
    entry = library.entry_for(library.find("team/pirate:v2"))
    assert_holds(entry.model_dump(mode="json"), written | {"model": str(weights)})
    with quiet_engine("team/pirate:v2", device="cpu") as engine:
        assert engine.max_input_sequence_length == 64


def test_the_history_of_the_terminal(home):
    shutil.copy(SAMPLES / "chat_history", home)
    assert list(_history().load_history_strings()) == ["Two\nlines, 你好", "Hello"]


def test_packed_weights_change_only_with_their_version(home):
    tokenmill("pull", CONVERTED)
    (entry,) = home.glob("packed/*")
    sample = SAMPLES / f"packed-v{packed_cache.VERSION}.bin"
    assert entry.read_bytes() == sample.read_bytes()


def test_packed_weights_of_an_earlier_version_are_rebuilt_and_listed_as_outdated(home):
    (home / "packed").mkdir()
    shutil.copy(SAMPLES / "packed-v2.bin", home / "packed" / "v2-key.bin")
    tokenmill("pull", CONVERTED)
    assert [entry.model for entry in packed_cache.list_entries()] == [None, str(CONVERTED)]


def test_a_page_of_a_tier():
    entry = (SAMPLES / f"page-v{store.VERSION}.bin").read_bytes()
    assert store.unseal("key", entry) == bytes(range(64))


def test_the_record_of_a_download(home):
    folder = home / "downloads" / "model"
    (folder / "files").mkdir(parents=True)
    (folder / "files" / "model.gguf").touch()
    shutil.copy(SAMPLES / f"source-v{downloads.VERSION}.json", folder / "source.json")
    (found,) = downloads.list_downloads()
    assert (found.source, found.model) == ("s3://bucket/model.gguf", folder / "files/model.gguf")


def test_a_listing_of_the_hub(home):
    HubRecord(home).add(None, "other", [])
    (path,) = home.glob("listings/*")
    shutil.copy(SAMPLES / f"listing-{path.name.partition('-')[0]}.json", path)
    assert HubRecord(home).snapshots_of(None) == [home / "0123abcd"]
    assert HubRecord(home).files_of("0123abcd") == ["config.json", "model.safetensors"]


def test_a_listing_of_modelscope(home):
    """It shows that the download of the second file was not finished."""
    for tag in ("Q4_0", "Q8_0"):
        shutil.copy(CONVERTED, home / f"a-{tag}.gguf")
    modelscope._Record(home).set("other", [])
    (path,) = home.glob("listings/*")
    shutil.copy(SAMPLES / f"listing-{path.name.rpartition('-')[0]}.json", path)
    assert modelscope.whole_model_in(home, "Q4_0") == home / "a-Q4_0.gguf"
    assert modelscope.whole_model_in(home, "Q8_0") is None
