"""GGUF models that see, from llama.cpp's own converters."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks import llama_cpp
from benchmarks.pictures import smolvlm_folder
from tests.support.checkpoints import VOCABULARY, edit_json, edit_tensors, quiet_engine
from tests.support.commands import tokenmill
from tests.support.families import FAMILIES
from tests.support.faults import wait_until
from tests.support.gguf_files import rewrite
from tests.support.images import about
from tests.support.namespaces import isolated
from tests.support.peers import ollama, run
from tests.support.seeing import CONVERSATIONS, ask, scores
from tests.support.tiny_models import IMAGE
from tokenmill import BadRequestError, ConfigError, ModelLoadError
from tokenmill.catalog import library
from tokenmill.server.ollama import creation, uploads

QWENS = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5 with pictures"]
NAMES = ["idefics3", "llava", "llava siglip", *QWENS, "gemma3 vision", "mistral3 vision"]
NAMES += [f"gemma4 vision {size}" for size in ("small", "large", "unified")]
OLLAMAS = ["qwen2_5_vl", "qwen3_vl", "qwen3_5 with pictures", "gemma3 vision", "mistral3 vision"]
OLLAMAS += ["gemma4 vision small"]
# The tiny models differ here from the published ones, whose values the converter takes for granted.
QWEN_KEYS = {"image_min_pixels": 4 * 64, "image_max_pixels": 40 * 64, "window_size": 24}


def as_published(name, folder):
    """The tiny model, with what the converter or its files take for granted of the real ones."""
    family = FAMILIES[name]
    text, tower = (dict(family.settings[key]) for key in ("text_config", "vision_config"))
    if "qwen3_5" in name:
        family, text = replace(family, has_mtp=True), text | {"mtp_num_hidden_layers": 1}
    if "mistral3" in name:  # The converter numbers the projector's layers as those of the tower.
        tower |= {"num_hidden_layers": 3, "hidden_act": "silu"}
    if "gemma3" in name:
        layers = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
        text |= layers | {"num_hidden_layers": 6, "query_pre_attn_scalar": text["head_dim"]}
    if "gemma4" in name:
        tokens = ("<|image|>", "<|image>", "<image|>")
        family = replace(family, image_tokens=tokens, placeholder=tokens[0])
        if "unified" in name:
            tower["mm_posemb_size"] = 280
        else:
            text |= {"pad_token_id": 0, "use_bidirectional_attention": None}
            tower["position_embedding_size"] = 3 * 280
    if "gemma" in name:  # The converter drops the rows beyond the tokenizer's.
        unused = (f"<unused{number}>" for number in range(VOCABULARY - IMAGE - 3))
        family = replace(family, image_tokens=(*family.image_tokens, *unused))
    if "siglip" in name:
        processor = "SiglipImageProcessorPil", {"size": {"height": 28, "width": 28}}
        family = replace(family, processor=processor)
    settings = family.settings | {"text_config": text, "vision_config": tower}
    replace(family, settings=settings).make(folder)
    if "unified" in name:
        edit_json(folder / "config.json", audio_config={"audio_embed_dim": 8})
    if "gemma3" in name:
        edit_tensors(folder, nest_tower)
        edit_json(folder / "preprocessor_config.json", image_seq_length=16)
    if family.gguf is not None:
        family.prepare_for_gguf(folder)
    return folder


def nest_tower(tensors):
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace(".", ".vision_model.", 1)] = tensors.pop(name)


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
    actual = logprobs(folder / "model.gguf", max_image_tokens=70)
    assert not caplog.records
    np.testing.assert_allclose(actual, logprobs(folder), atol=0.01)  # Some tensors get 16 bits.


def assert_reads_without_its_tower(model):
    with quiet_engine(model) as seeing, quiet_engine(model, max_image_tokens=0) as reading:
        assert scores(ask(reading, ["Only text"])) == scores(ask(seeing, ["Only text"]))
        with pytest.raises(BadRequestError, match="since max_image_tokens is 0"):
            ask(reading, CONVERSATIONS["tall"])


def test_a_converted_model_sees_as_its_folder(converted, caplog):
    for folder in converted.values():
        assert_sees_as(folder, caplog)
    assert_reads_without_its_tower(converted["qwen3_vl"] / "model.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_family_sees_as_its_folder(all_converted, name, caplog):
    assert_sees_as(all_converted[name], caplog)
    assert_reads_without_its_tower(all_converted[name] / "model.gguf")


@pytest.fixture(scope="module")
def ollama_store(all_converted, tmp_path_factory):
    """Ollama's own converter puts each tower into the model's file."""
    home, program = tmp_path_factory.mktemp("ollama"), ollama()
    place = {"env": {"HOME": str(home), "PATH": os.environ["PATH"]}, "capture_output": True}
    with isolated(), subprocess.Popen([program, "serve"], env=place["env"]) as server:
        try:
            wait_until(lambda: subprocess.run([program, "list"], **place).returncode == 0)
            for number, name in enumerate(OLLAMAS):
                ignored = shutil.ignore_patterns("*.gguf")
                folder = shutil.copytree(all_converted[name], home / str(number), ignore=ignored)
                (folder / "Modelfile").write_text("FROM .")
                subprocess.run([program, "create", f"m{number}"], cwd=folder, **place)
        finally:
            server.kill()
    return home / ".ollama/models"


@pytest.mark.slow
@pytest.mark.parametrize("name", OLLAMAS)
def test_a_tower_within_ollamas_file(all_converted, ollama_store, name, monkeypatch, caplog):
    """The text model is llama.cpp's, since Ollama does not keep the tiny tokenizer."""
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama_store))
    folder, blob = all_converted[name], library.find(f"m{OLLAMAS.index(name)}").path
    if name == "qwen2_5_vl":
        keys = {f"qwen25vl.vision.{key}": value for key, value in QWEN_KEYS.items()}
        blob = rewrite(blob, folder / "ollama", keys)
    actual = logprobs(folder / "model.gguf", mmproj=blob, max_image_tokens=70)
    assert not caplog.records
    np.testing.assert_allclose(actual, logprobs(folder), atol=0.02)  # Its matrices have 16 bits.


def test_the_option_names_a_projector_or_none(converted, pair):
    model, projector = pair
    assert "without an mmproj file" in refusal(model)
    assert logprobs(model, mmproj=projector) == logprobs(converted["idefics3"] / "model.gguf")
    assert "mmproj is none" in refusal(converted["idefics3"] / "model.gguf", mmproj="none")
    with pytest.raises(ConfigError, match="holds all of its own weights"):
        quiet_engine(converted["idefics3"], mmproj=projector)


def test_a_wrong_projector_stops_the_load_only_if_it_was_named(pair, tmp_path):
    model, projector = pair
    wrong = rewrite(projector, tmp_path / "mmproj-smol.gguf", {"clip.vision.projection_dim": 7})
    cause = "mmproj-smol.gguf does not fit smol-F32.gguf. It gives rows of 7 values"
    assert cause in refusal(model)
    for named, message in (
        (wrong, cause),
        (model, "architecture 'llama', not an mmproj file"),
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


def test_a_projector_layer_of_ollamas_and_an_upload(converted, pair, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setenv("TOKENMILL_DATA_HOME", str(tmp_path / "data"))
    layers, files = [], {}
    for kind, file in zip(("model", "projector"), pair, strict=True):
        digest = files[kind] = f"sha256-{hashlib.sha256(file.read_bytes()).hexdigest()}"
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest})
        for target in (tmp_path / "blobs" / digest, uploads.upload_path(digest)):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
    manifest = tmp_path / "manifests/registry.ollama.ai/library/seer/latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": layers}))
    body = {"files": files}
    creation.create("uploaded", body, creation.settings_of("uploaded", body), lambda *_: None)

    expected = logprobs(converted["idefics3"] / "model.gguf", ["tall"])
    assert logprobs("seer", ["tall"]) == logprobs("uploaded", ["tall"]) == expected
    assert library.find("seer").size == sum(file.stat().st_size for file in pair)
    assert json.loads(tokenmill("show", "seer", "--json"))["takes_images"]


@pytest.mark.slow
def test_smolvlm_answers_alike_from_its_folder_and_from_gguf():
    folder = smolvlm_folder()
    picture = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(picture).ellipse((90, 40, 210, 160), "red")
    messages = about(picture, "Describe the shape and its colour.", detail="low")
    files = llama_cpp.make_gguf(folder, "F16"), llama_cpp.make_projector(folder, "F16")
    replies = []
    for model, projector in ((folder, None), files):
        with quiet_engine(model, mmproj=projector, max_single_sequence_length=512) as engine:
            options = {"max_tokens": 12, "temperature": 0, "logprobs": True}
            replies.append(engine.chat.completions.create(messages=messages, **options))
    own, converted = (reply.choices[0].message.content for reply in replies)
    assert own == converted
    assert "circle" in own
    logprobs = [[logprob for _, logprob in scores(reply)] for reply in replies]
    np.testing.assert_allclose(*logprobs, atol=0.05)
