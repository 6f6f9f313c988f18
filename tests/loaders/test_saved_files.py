"""Files as people save them give the result of clean ones, or a message that names the cause."""

import json
from random import Random

import pytest
import torch
from safetensors.torch import save_file

from tests.support.checkpoints import edit_json
from tests.support.stored import answer, assert_refused
from tests.support.tokenizers import CORPUS, byte_level
from tokenmill import ModelLoadError
from tokenmill.bench.prompts import sharegpt_prompts
from tokenmill.loaders.tokenizers.folder import read_vocabulary
from tokenmill.loading.adapters import attach
from tokenmill.loading.checkpoints import open_model
from tokenmill.workbench.texts import read_corpus

TEMPLATE = "{% for m in messages %}\n{{ m.role }} é\n{{ m.content }}\n{% endfor %}\n"
TEXT = "The café was open.\n\n\tIt was late.\n"


@pytest.fixture(params=[("utf-8-sig", "\r\n"), ("utf-8", "\r")], ids=repr)
def save(request):
    encoding, newline = request.param
    return lambda path, text: path.write_text(text, encoding, newline=newline)


def loosely(value):
    return f"\n{json.dumps(value, indent=chr(9), ensure_ascii=False)} \n\n"


@pytest.fixture
def adapter(tmp_path):
    layer = "base_model.model.model.layers.0.mlp.up_proj"
    factors = {"lora_A": torch.ones(4, 72), "lora_B": torch.ones(112, 4)}
    tensors = {f"{layer}.{name}.weight": factor for name, factor in factors.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    return tmp_path


def scale_of(adapter, base):
    model = open_model(str(base))
    adapted = attach(model, [adapter], reopen=None)
    plan, weights = adapted.plan, adapted.weights
    (part,) = weights.parts(next(name for name in plan.weights if name.startswith("adapter 0 up")))
    return next(part.slabs()).codes.max()


def test_a_models_files(tiny_copy, save):
    edit_json(tiny_copy / "generation_config.json", repetition_penalty=3.0)
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=TEMPLATE)
    expected = answer(tiny_copy)
    edit_json(tiny_copy / "tokenizer_config.json", chat_template="outdated")
    save(tiny_copy / "chat_template.jinja", TEMPLATE)
    for path in tiny_copy.glob("*.json"):
        save(path, loosely(json.loads(path.read_bytes())))
    assert answer(tiny_copy) == expected


def test_an_adapters_config(tiny, adapter, save):
    save(adapter / "adapter_config.json", loosely({"lora_alpha": 6, "use_rslora": True}))
    assert scale_of(adapter, tiny) == 3


def test_json_may_be_utf_16(tiny, adapter):
    (adapter / "adapter_config.json").write_text('{"lora_alpha": 12}', "utf-16")
    assert scale_of(adapter, tiny) == 3


def test_a_text_to_evaluate_or_calibrate_on(tmp_path, save):
    save(tmp_path / "text", TEXT)
    assert read_corpus(tmp_path / "text") == TEXT


def test_sharegpt(tmp_path, save):
    records = [{"conversations": [{"from": " Human ", "value": text}]} for text in ("a", "é")]
    for text in (loosely(records), "\n\n".join(map(json.dumps, records))):
        save(tmp_path / "data", text)
        assert sorted(sharegpt_prompts(tmp_path / "data", 2, Random(0))) == ["a", "é"]


def test_merges(tmp_path, save):
    byte_level().model.save(str(tmp_path))
    path, expected = tmp_path / "merges.txt", read_vocabulary(tmp_path).tokenizer.encode(CORPUS[0])
    save(path, path.read_text("utf-8").replace(" ", "\t").replace("\n", " \n \n"))
    assert read_vocabulary(tmp_path).tokenizer.encode(CORPUS[0]).ids == expected.ids
    save(path, "alone\n")
    with pytest.raises(ModelLoadError, match="merges.txt is damaged.*'alone' has no two halves"):
        read_vocabulary(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chat_template.jinja", b"\r\n", "is empty"),
        ("chat_template.jinja", TEMPLATE.encode("cp1252"), "Save it as UTF-8"),
        ("generation_config.json", b'{\n"top_p": 0.9,\n}', "not valid JSON.*line [23]"),
        ("tokenizer_config.json", b'{"add_bos_token": "false"}', "must be true or false"),
    ],
    ids=["empty", "code page", "trailing comma", "quoted flag"],
)
def test_a_mistake_in_a_models_file_is_named(tiny_copy, name, content, message):
    (tiny_copy / name).write_bytes(content)
    assert_refused(tiny_copy, f"{name}.*{message}")


def test_an_empty_template_in_the_settings_is_none(tiny_copy):
    edit_json(tiny_copy / "tokenizer_config.json", chat_template="")
    assert read_vocabulary(tiny_copy).chat_templates == {}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_rslora": "false"}, "use_rslora must be true or false"),
        ({"lora_alpha": float("nan")}, "lora_alpha.*not finite"),
        ({"peft_type": "lora"}, "peft_type 'lora' is not supported"),
    ],
)
def test_a_mistake_in_an_adapters_config_is_named(tiny, adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(ModelLoadError, match=message):
        scale_of(adapter, tiny)


def test_a_pickled_adapter_is_never_read(tiny, adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelLoadError, match="adapter_model.bin is pickled"):
        scale_of(adapter, tiny)
