"""Names, and the models that other programs have put on the disk."""

import json
import os
import shutil

import pytest

from tests.support.commands import tokenmill
from tests.support.stored import answer
from tokenmill.catalog import library
from tokenmill.contracts.errors import LibraryError, ModelNotFoundError
from tokenmill.loaders.sources.locate import locate
from tokenmill.loaders.sources.short_names import SHORT_NAMES, expand_short_name


@pytest.fixture
def put(user, q4):
    def put(path):
        (user / path).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(q4, user / path)

    return put


@pytest.fixture
def studio(put):
    files = ["Alpha-4B-GGUF/Alpha-4B-Q4_K_M", "Alpha-4B-GGUF/Alpha-4B-Q8_0", "Beta-GGUF/beta.f16"]
    files += ["Beta-GGUF/mmproj-beta-f16", "Beta-GGUF/mtp-beta-Q8_0", "Half/h-00001-of-00002"]
    return [put(f".lmstudio/models/maker/{file}.gguf") for file in files]


def listed():
    return {model.name: model.store for model in library.list_models()}


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("maker/Alpha-4B-GGUF:Q8_0", 1),
        ("MAKER/alpha-4b-gguf:q8_0", 1),
        ("hf.co/maker/Alpha-4B-GGUF", 0),
        ("huggingface.co/maker/Alpha-4B-GGUF:Alpha-4B-Q8_0.gguf", 1),
        ("maker/Beta-GGUF:latest", 2),
        ("beta", 2),
        ("Beta:latest", 2),
        ("q8_0", 1),
    ],
)
def test_names_of_a_model_in_lm_studios_folder(studio, hub, name, index):
    assert locate(name) == library.find(name).path == studio[index]
    assert not hub.sent


def test_only_whole_models_are_listed(studio):
    tags = ["Alpha-4B-GGUF:Q4_K_M", "Alpha-4B-GGUF:Q8_0", "Beta-GGUF:F16"]
    assert listed() == {f"maker/{tag}": "LM Studio" for tag in tags}


@pytest.mark.parametrize("name", ["llava", "llava:7b", "smollm2:135m-instruct-q8_0"])
def test_a_name_from_ollamas_registry_says_how_to_get_the_model(user, name):
    with pytest.raises(ModelNotFoundError, match="registry is not read.*`ollama pull`"):
        locate(name)


def test_ls_lists_as_in_ollama(studio):
    assert "maker/Beta-GGUF:F16" in tokenmill("ls", "beta")


def test_ambiguous_names_and_near_misses(studio):
    with pytest.raises(LibraryError, match="2 models .*Alpha-4B-GGUF:Q4_K_M, .*:Q8_0"):
        locate("alpha")
    for name, meant in {
        "bteagguf": "maker/Beta-GGUF:F16",
        "maker/Beta": "maker/Beta-GGUF:F16",
        "qwen3:8": "qwen3:8b",
        "gemma-4": "gemma4:e4b",
    }.items():
        with pytest.raises(ModelNotFoundError, match=f"Did you mean .*{meant}"):
            locate(name)
    for name in ("zzz", "", " ", "x" * 100_000, "./beta"):
        with pytest.raises(ModelNotFoundError) as caught:
            library.find(name)
        assert len(str(caught.value)) < 600
    with pytest.raises(ModelNotFoundError):
        library.find("beta", exact=True)


def test_a_short_name(hub, q4, gguf_files):
    hub.add_folder("Qwen/Qwen3-8B-GGUF", gguf_files)
    with pytest.raises(ModelNotFoundError, match="tokenmill pull qwen3:8b"):
        library.find("qwen3")
    assert answer("Qwen3") == answer(q4)
    assert library.pull("qwen3:8b-q8_0").name == "Qwen/Qwen3-8B-GGUF:Q8_0"
    model = library.find("qwen3:latest", exact=True)
    assert (model.name, model.aliases) == ("qwen3:8b", ("Qwen/Qwen3-8B-GGUF:Q4_K_M", "qwen3"))
    assert all(expand_short_name(name) == f"hf://{SHORT_NAMES[name]}" for name in SHORT_NAMES)


def test_lm_studios_settings_may_move_its_folder(put, user):
    put("disk/maker/Moved-GGUF/moved-Q4_0.gguf")
    (user / "studio").mkdir()
    (user / ".lmstudio-home-pointer").write_text(f"{user / 'studio'}\n")
    (user / "studio/settings.json").write_text(json.dumps({"downloadsFolder": str(user / "disk")}))
    assert listed() == {"maker/Moved-GGUF:Q4_0": "LM Studio"}


def test_llama_cpps_cache_in_both_layouts(put, user, hub):
    flat = put(".cache/llama.cpp/bartowski_Qwen_Qwen3-0.6B-GGUF_Qwen_Qwen3-0.6B-Q4_K_M.gguf")
    put(".cache/llama.cpp/plain.gguf")
    cache = ".cache/llama.cpp/models--org--Tiny-GGUF"
    put(f"{cache}/snapshots/{'a' * 40}/Tiny-Q4_K_M.gguf")
    (user / cache / "refs").mkdir()
    (user / cache / "refs/main").write_text("a" * 40)
    assert listed() == dict.fromkeys(["org/Tiny-GGUF:Q4_K_M", "plain", "qwen3:0.6b"], "llama.cpp")
    assert library.pull("qwen3:0.6b").path == flat
    assert library.pull("org/Tiny-GGUF").store == "llama.cpp"
    assert not hub.sent


def test_a_copy_of_another_file_does_not_stand_for_the_usual_one(put):
    put(".lmstudio/models/org/Wide/Wide-Q4_K_M.gguf")
    assert locate("org/Wide").is_dir()
    library.pull("org/Tiny-GGUF:Q8_0")
    assert library.pull("org/Tiny-GGUF").name == "org/Tiny-GGUF:Q4_K_M"


@pytest.mark.parametrize("name", ["org/Tiny-GGUF", "ORG/tiny-gguf", "hf.co/org/Tiny-GGUF:latest"])
def test_rm_takes_no_other_file_for_the_usual_one(name):
    other = library.pull("org/Tiny-GGUF:Q8_0")
    with pytest.raises(ModelNotFoundError, match="no model"):
        library.remove(name)
    library.pull("org/Tiny-GGUF")
    assert library.remove(name).name == "org/Tiny-GGUF:Q4_K_M"
    assert library.list_models() == [other]


def test_two_copies_of_a_model_each_have_a_name(put):
    library.pull("org/Tiny-GGUF")
    copy = put(".lmstudio/models/org/Tiny-GGUF/Tiny-Q4_K_M.gguf")
    assert library.find("org/Tiny-GGUF:Q4_K_M").store == "hub"
    assert locate("lmstudio/org/Tiny-GGUF:Q4_K_M") == copy


def test_rm_spares_other_programs_and_wants_whole_names(studio, capsys):
    library.pull("org/Tiny-GGUF")
    library.pull("org/Wide")
    output = tokenmill("rm", "maker/Beta-GGUF:F16", "tiny", "org/wide")
    errors = capsys.readouterr().err
    assert "belongs to LM Studio" in errors
    assert "Give the whole name" in errors
    assert output.startswith("Removed org/Wide, which freed")
    assert all(map(os.path.exists, studio))
    assert "org/Tiny-GGUF:Q4_K_M" in listed()


def test_other_commands_take_library_names(studio, user):
    assert json.loads(tokenmill("models", "inspect", "beta", "--json"))["path"] == str(studio[2])
    tokenmill("convert", "beta", "-q", "q8", "-o", user / "out.gguf")
    assert answer("beta", additional_models=["q8_0"]) == answer("beta")
