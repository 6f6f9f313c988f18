"""GGUF models that see, from llama.cpp's own converters."""

import shutil
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest

from benchmarks import llama_cpp
from tests.support.checkpoints import edit_tensors, quiet_engine
from tests.support.commands import tokenmill
from tests.support.families import FAMILIES
from tests.support.gguf_files import rewrite
from tests.support.peers import run
from tests.support.seeing import CONVERSATIONS, ask, scores
from tokenmill import BadRequestError, ConfigError, ModelLoadError

QWENS = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5 with pictures"]
NAMES = ["idefics3", "llava", "llava siglip", *QWENS]
# The tiny models differ here from the published ones, whose values the converter takes for granted.
QWEN_KEYS = {"image_min_pixels": 4 * 64, "image_max_pixels": 40 * 64, "window_size": 24}


def as_published(name, folder):
    """The tiny model, with what the converter or its files take for granted of the real ones."""
    family = FAMILIES[name]
    text = dict(family.settings["text_config"])
    if "qwen3_5" in name:
        family, text = replace(family, has_mtp=True), text | {"mtp_num_hidden_layers": 1}
    if "gemma4" in name and "unified" not in name:
        text |= {"pad_token_id": 0, "use_bidirectional_attention": None}
    if "gemma4" in name:
        tokens = ("<|image|>", "<|image>", "<image|>")
        family = replace(family, image_tokens=tokens, placeholder=tokens[0])
    replace(family, settings=family.settings | {"text_config": text}).make(folder)
    if name == "qwen3_vl_moe":
        edit_tensors(folder, transpose_experts)
    return folder


def transpose_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].mT.contiguous()


def convert(names, root):
    folders = {name: as_published(name, root / name) for name in names}
    command = [sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter()]
    run(*command, "--mmproj", *folders.values())
    for projector in (folders[name] / "mmproj.gguf" for name in names if name in QWENS):
        keys = {f"clip.vision.{key}": value for key, value in QWEN_KEYS.items()}
        rewrite(projector.rename(root / "plain.gguf"), projector, keys)
    return folders


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return convert(["idefics3", "qwen3_vl"], tmp_path_factory.mktemp("projectors"))


@pytest.fixture(scope="module")
def all_converted(tmp_path_factory):
    return convert(NAMES, tmp_path_factory.mktemp("families"))


def logprobs(model, conversations=CONVERSATIONS, **options):
    """Each conversation's length in tokens, and then the log probabilities of its reply."""
    with quiet_engine(model, **options) as engine:
        replies = [ask(engine, CONVERSATIONS[name]) for name in conversations]
    return [[one.usage.prompt_tokens, *(own for _, own in scores(one))] for one in replies]


def refusal(model, **options):
    with quiet_engine(model, **options) as engine:
        assert ask(engine, ["text"]).choices
        with pytest.raises(BadRequestError, match="takes no images, since") as caught:
            ask(engine, CONVERSATIONS["tall"])
    return str(caught.value)


@pytest.fixture
def pair(converted, tmp_path):
    """Copies of a model and its projector, in folders of their own."""
    (tmp_path / "other").mkdir()
    model = shutil.copy(converted["idefics3"] / "model.gguf", tmp_path / "smol-F32.gguf")
    return model, shutil.copy(converted["idefics3"] / "mmproj.gguf", tmp_path / "other/eyes")


def assert_sees_as(folder, caplog):
    """tests/models compares each folder with transformers, on the same conversations."""
    assert (folder / "mmproj.gguf").exists(), (folder / "error.txt").read_text()
    actual = logprobs(folder / "model.gguf")
    assert not caplog.records
    np.testing.assert_allclose(actual, logprobs(folder), atol=5e-3)


def test_a_converted_model_sees_as_its_folder(converted, caplog):
    for folder in converted.values():
        assert_sees_as(folder, caplog)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_family_sees_as_its_folder(all_converted, name, caplog):
    assert_sees_as(all_converted[name], caplog)


def test_the_option_names_a_projector_or_none(converted, pair):
    model, projector = pair
    assert "without an mmproj file" in refusal(model)
    assert logprobs(model, mmproj=projector) == logprobs(converted["idefics3"] / "model.gguf")
    assert "mmproj is none" in refusal(converted["idefics3"] / "model.gguf", mmproj="none")
    assert "max_image_tokens" in refusal(converted["qwen3_vl"] / "model.gguf", max_image_tokens=0)
    with pytest.raises(ConfigError, match="holds all of its own weights"):
        quiet_engine(converted["idefics3"], mmproj=projector)


def test_a_wrong_projector_stops_the_load_only_if_it_was_named(pair, tmp_path):
    model, projector = pair
    wrong = rewrite(projector, tmp_path / "mmproj-smol.gguf", {"clip.vision.projection_dim": 7})
    cause = "mmproj-smol.gguf does not fit smol-F32.gguf. It gives rows of 7 values"
    assert cause in refusal(model)
    for named, message in (
        (wrong, cause),
        (model, "architecture 'llama', and no mmproj file"),
        (tmp_path / "absent", "absent, which is not a file"),
    ):
        with pytest.raises(ModelLoadError, match=message):
            quiet_engine(model, mmproj=named)
    wrong.write_bytes(projector.read_bytes()[:5000])
    assert "mmproj-smol.gguf is damaged" in refusal(model)
    assert str(tmp_path) not in refusal(model)


def test_what_is_unclear_or_not_supported_is_named(pair, tmp_path):
    model, projector = pair
    beside = rewrite(projector, tmp_path / "mmproj-F16.gguf", {"clip.projector_type": "resampler"})
    assert "type 'resampler' is not supported" in refusal(model, mmproj=beside)
    (tmp_path / "another-F16.gguf").touch()
    assert "do not tell which model mmproj-F16.gguf belongs to" in refusal(model)


def test_a_quantized_projector_with_the_earlier_names_of_its_mlp(pair, tmp_path):
    model, projector = pair

    def edit(tensors):
        for up in [name for name in tensors if "ffn_up" in name]:
            down = up.replace("ffn_up", "ffn_down")
            tensors[up], tensors[down] = tensors[down], tensors[up]
        kind = gguf.GGMLQuantizationType.Q8_0
        tensors["mm.model.fc.weight"] = gguf.quantize(tensors["mm.model.fc.weight"][0], kind), kind

    earlier = rewrite(projector, tmp_path / "earlier", edit_tensors=edit)
    actual, expected = (logprobs(model, ["wide"], mmproj=own) for own in (earlier, projector))
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_a_template_for_text_alone_gets_a_marker_for_each_picture(converted):
    model = converted["qwen3_vl"] / "model.gguf"
    text_only = "{% for m in messages %}{{ '<|im_start|>' + m.content }}<|im_end|>{% endfor %}"
    with quiet_engine(model, chat_template=text_only) as plain, quiet_engine(model) as own:
        assert scores(ask(plain, CONVERSATIONS["two"])) == scores(ask(own, CONVERSATIONS["two"]))


@pytest.mark.parametrize("source", ["", "model.gguf"])
def test_convert_keeps_the_pictures(converted, tmp_path, source):
    model = converted["idefics3"] / source
    tokenmill("convert", model, "-q", "f32", "-o", tmp_path / "own.gguf")
    assert logprobs(tmp_path / "own.gguf", ["two"]) == logprobs(model, ["two"])
