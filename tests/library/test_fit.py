"""`show`: what a model needs, before it is downloaded."""

import json
import shlex
import shutil

import pytest

from tests.support.commands import tokenmill
from tokenmill import BadRequestError, ConfigError, ModelLoadError
from tokenmill.catalog import library
from tokenmill.config.engine import EngineConfig, merge_arguments
from tokenmill.loaders.sources import outline
from tokenmill.loading.checkpoints import open_model
from tokenmill.loading.load import prepare_model
from tokenmill.loading.options import LoadOptions
from tokenmill.system import host


def show(*arguments):
    return json.loads(tokenmill("show", *arguments, "--json"))


def memory_by_quantization(shown):
    return {one["quantization"]: one["memory_bytes"] for one in shown["fit"]["choices"]}


def test_headers_tell_what_the_whole_files_do(hub, wide, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 10**10)
    before = show("org/Wide")
    assert hub.bytes_sent(".safetensors") < (wide / "model.safetensors").stat().st_size / 20
    assert not before["is_downloaded"]
    assert not library.list_models()
    assert json.loads(tokenmill("models", "inspect", "org/Wide", "--json"))["path"] is None
    model = library.pull("org/Wide")
    assert show("org/Wide") == before | {"is_downloaded": True, "path": str(model.path)}
    assert list(memory_by_quantization(before)) == ["q4", "q5", "q6", "q8", "as stored"]
    assert library.describe(model).parameters == before["parameters"]


def test_the_memory_is_that_of_a_load_at_that_context(q4):
    short, long = (show(q4, "--context", tokens) for tokens in (64, 256))
    growth = long["fit"]["asked"]["memory_bytes"] - short["fit"]["asked"]["memory_bytes"]
    assert growth >= 192 * short["cache_bytes_a_token"]
    config = merge_arguments(EngineConfig(max_single_sequence_length=64), model=str(q4))
    assert (
        prepare_model(LoadOptions(config=config)).total_bytes
        == short["fit"]["asked"]["memory_bytes"]
    )


def test_the_best_gguf_file_follows_the_free_memory(hub, gguf_files, monkeypatch):
    monkeypatch.setattr(outline, "GGUF_HEADER_BYTES", 50_000)
    shown = show("org/Tiny-GGUF")
    assert {name for name, _, _ in hub.sent} == {"Tiny-Q4_K_M.gguf"}
    assert hub.bytes_sent(".gguf") < shown["file_bytes"] / 2
    assert shown["fit"]["best"]["arguments"] == "org/Tiny-GGUF:Q8_0"

    needs = memory_by_quantization(shown)
    exact = show(gguf_files / "Tiny-Q8_0.gguf")["fit"]["asked"]["memory_bytes"]
    assert needs["Q8_0"] - needs["Q4_K_M"] == pytest.approx(exact - needs["Q4_K_M"], rel=0.2)
    monkeypatch.setattr(host, "available_memory", lambda: int((needs["Q8_0"] - 1000) / 0.85))
    assert "tokenmill run org/Tiny-GGUF:Q4_K_M" in tokenmill("show", "org/Tiny-GGUF:F16")
    monkeypatch.setattr(host, "available_memory", lambda: 1000)
    assert "None fits" in tokenmill("show", "org/Tiny-GGUF")


def suggested_command(*arguments):
    return shlex.split(tokenmill("show", *arguments).partition("The best that fits: tokenmill")[2])


def test_the_suggested_command_loads_the_model_as_it_was_sized(q4, tmp_path, monkeypatch):
    model = shutil.copy(q4, tmp_path / "my model.gguf")
    command = suggested_command(model, "--context", 64, "--kv-cache-dtype", "q8", "--device", "cpu")
    flags = "--device cpu --kv-cache-dtype q8 --max-single-sequence-length 64"
    assert command == ["run", str(model), *flags.split()]
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(BadRequestError, match=r"\b64\b"):
        tokenmill(*command, "word " * 70, "--no-server")


def test_a_model_that_cannot_chat_is_served(family_folder):
    assert suggested_command(family_folder("bert"))[0] == "serve"


def test_a_repository_without_the_usual_file(hub):
    del hub.repositories["org/Tiny-GGUF"]["Tiny-Q4_K_M.gguf"]
    assert list(memory_by_quantization(show("org/Tiny-GGUF"))) == ["Q8_0", "F16"]


def test_a_pulled_model_is_not_asked_for_again(hub, q4):
    url = f"{hub.url}/org/Tiny-GGUF/resolve/main/{q4.name}"
    model = library.pull(url)
    hub.repositories.clear()
    assert show(url)["path"] == str(model.path)


def test_a_source_that_sends_only_whole_files_is_not_downloaded(user):
    with pytest.raises(ModelLoadError, match="tokenmill pull"):
        show(f"git+file://{user}/repository")


def test_a_context_beyond_the_window_is_refused_by_its_flag(q4):
    with pytest.raises(ConfigError, match="--context is 999999, but the model's window is"):
        show(q4, "--context", 999999)


def test_a_file_that_is_quantized_already_gets_no_advice_to_quantize(q4):
    assert open_model(str(q4)).weights.smaller_quantizations() == ()
