"""Architectures that run through transformers."""

import importlib.util
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import edit_json, edit_tensors, quiet_engine
from tests.support.executors import relative_error
from tests.support.faults import core_of
from tests.support.images import about, noise
from tests.support.recorder import Recorder
from tests.support.stored import answer, assert_refused
from tests.support.tiny_models import TEXT, Known
from tests.support.tokenizers import CORPUS
from tokenmill import BadRequestError, ConfigError, GenerationError, ModelLoadError
from tokenmill.cli.chat_model import EngineModel
from tokenmill.cli.chat_session import ChatSession
from tokenmill.frontend.prepared import prepare
from tokenmill.frontend.request import Completions, Request

_PEGASUS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 0}
OTHERS = {
    "codegen": Known("codegen", TEXT | {"rotary_dim": 8}),
    "mamba": Known("mamba", TEXT),
    "without a cache": Known("openai-gpt", TEXT),
    "another head": Known("bert", TEXT | {"is_decoder": True}),
    "pegasus": Known("pegasus", {"vocab_size": 420, **_PEGASUS}, "Seq2SeqLM"),
}
_VISION = {
    "hidden_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 40,
}
_VISION |= {"image_size": 16, "patch_size": 8}
CAPTIONERS = {
    "vision-encoder-decoder": {
        "encoder": _VISION | {"model_type": "vit"},
        "decoder": TEXT | {"model_type": "gpt2", "add_cross_attention": True, "is_decoder": True},
        "decoder_start_token_id": 1,
    },
    "blip": {
        "vision_config": _VISION,
        "text_config": TEXT | {"sep_token_id": 2, "encoder_hidden_size": 96},
    },
}
STORY = (
    "The weather was fine that day. " * 80
    + "The bridge was built by Ada Quill in 1887. "
    + "Nobody came. " * 90
)


@pytest.mark.parametrize("name", OTHERS)
def test_text_generation(tmp_path, caplog, name):
    family = OTHERS[name]
    with quiet_engine(family.make(tmp_path), prefill_chunk_size=16) as engine:
        assert "slow path" in caplog.text
        recorder, prompt = Recorder(engine), engine.tokenizer.encode(CORPUS[0] * 2)
        engine.completions.create(prompt=prompt, seed=0, n=2, max_tokens=8, ignore_eos=True)
        form = {"type": "choice", "choice": ["the lazy dog", "quick brown fox"]}
        assert (
            engine.completions.create(prompt="a", response_format=form).choices[0].text
            in form["choice"]
        )
    reply, oracle = recorder.tokens(0)[:-1], family.oracle(tmp_path)
    with torch.no_grad():
        expected = (
            oracle(prompt + reply)
            if family.kind == "CausalLM"
            else oracle(prompt, decoder_input_ids=torch.tensor([[0, *reply]]))
        )
    assert relative_error(recorder.logits(0), expected[-8:].numpy()) < 1e-4


@pytest.mark.parametrize("name", CAPTIONERS)
def test_image_to_text(tmp_path, name):
    settings = ("ViTImageProcessorPil", {"size": {"height": 16, "width": 16}})
    family = Known(name, CAPTIONERS[name], "ImageTextToText", processor=settings)
    processor = family.image_processor
    with quiet_engine(family.make(tmp_path)) as engine:
        recorder = Recorder(engine)
        engine.chat.completions.create(
            messages=about(noise(0)), seed=0, temperature=0, max_tokens=6
        )
        with pytest.raises(BadRequestError, match="describes one image"):
            engine.chat.completions.create(messages=about("What is it?"))
        with pytest.raises(BadRequestError, match="reads no text"):
            engine.chat.completions.create(messages=about(noise(0), "How many cats?"))
        noise(0).save(tmp_path / "noise.png")
        chat = ChatSession(EngineModel(engine), None, {"max_tokens": 2})
        for line in (f"/image {tmp_path}/noise.png", ""):
            chat.handle(line)
        assert chat._usage["completion_tokens"] > 0
    output = family.load(tmp_path).generate(
        **processor(noise(0), return_tensors="pt"),
        max_new_tokens=6,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert relative_error(recorder.logits(0), torch.cat(output.logits).numpy()) < 1e-4


@pytest.mark.slow
def test_question_answering_over_several_windows():
    with quiet_engine("distilbert/distilbert-base-cased-distilled-squad") as engine:
        messages = [
            {"role": "system", "content": STORY},
            {"role": "user", "content": "Who built the bridge?"},
        ]
        reply = engine.chat.completions.create(messages=messages)
        assert reply.choices[0].message.content == "Ada Quill"
        assert reply.usage.prompt_tokens > 2 * engine.max_input_sequence_length
        stream = engine.completions.create(
            prompt=f"{STORY}\nWhen was the bridge built?", stream=True
        )
        assert [chunk.choices[0].text for chunk in stream] == ["1887"]
        with pytest.raises(BadRequestError, match="must have a context"):
            engine.completions.create(prompt="Who?")
        meaningless = {"n": 2, "bad_words": ["Ada"], "allowed_token_ids": [1]}
        meaningless |= {"stop_token_ids": [1], "truncate_prompt_tokens": 8}
        for name, value in meaningless.items():
            with pytest.raises(BadRequestError, match=f"{name} has no meaning"):
                engine.chat.completions.create(messages=messages, **{name: value})


def test_a_fault_in_transformers_fails_only_its_request(tmp_path):
    family = Known("bert", TEXT, "QuestionAnswering")
    with quiet_engine(family.make(tmp_path)) as engine:
        hook = core_of(engine)._executor._model.register_forward_hook(lambda *arguments: 1 / 0)
        with pytest.raises(GenerationError):
            engine.completions.create(prompt="Hello there\nWho?")
        hook.remove()
        assert (
            engine.completions.create(prompt="Hello there\nWho?").choices[0].text in "Hello there"
        )


def test_a_request_narrows_the_windows_of_a_question(tmp_path):
    with quiet_engine(Known("bert", TEXT, "QuestionAnswering").make(tmp_path)) as engine:

        def longest_input(window):
            request = Request(Completions([f"{CORPUS[0] * 9}\nWho?"]), context_window=window)
            inputs = prepare(engine._slot.get(), request).engine_request.encoder_inputs
            return max(len(one.tokens) for one in inputs)

        assert longest_input(None) > longest_input(24) == 24
        with pytest.raises(BadRequestError, match="leaves no room"):
            longest_input(2)


def test_refusals(tmp_path, monkeypatch):
    folder = OTHERS["codegen"].make(tmp_path / "codegen")
    with pytest.raises(ConfigError, match="quantization cannot be set"):
        quiet_engine(folder, quantization="q4")
    edit_tensors(folder, lambda tensors: tensors.pop("transformer.ln_f.bias"))
    with pytest.raises(ModelLoadError, match="ln_f.bias is missing"):
        quiet_engine(folder)
    with pytest.raises(ModelLoadError, match="ElectraModel.*only text generation"):
        quiet_engine(Known("electra", TEXT, "").make(tmp_path / "electra"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelLoadError, match=r"CodeGenForCausalLM.*tokenmill\[transformers\]"):
        quiet_engine(folder)


def test_only_the_listed_safetensors_are_read(tmp_path):
    folder = OTHERS["codegen"].make(tmp_path)
    expected, tensors = answer(folder), load_file(folder / "model.safetensors")
    torch.save({name: 2 * t for name, t in tensors.items()}, folder / "adapter_model.bin")
    edit_json(folder / "config.json", transformers_weights="adapter_model.bin")
    assert answer(folder) == expected

    edit_json(folder / "config.json", transformers_weights=None)
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / "model.safetensors").write_text("stray")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "shard.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert answer(folder) == expected

    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "would also load the adapter")


def test_a_models_own_code_is_never_imported(tmp_path):
    folder = OTHERS["codegen"].make(tmp_path)
    expected = answer(folder)
    (folder / "own.py").write_text("raise SystemExit('imported')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", auto_map=classes)
    assert answer(folder) == expected
    edit_json(folder / "config.json", model_type="own")
    assert_refused(folder, "code of its own, which tokenmill never runs")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_encoding_that_transformers_cannot_read_is_named(tmp_path, encoding):
    path = OTHERS["codegen"].make(tmp_path) / "config.json"
    path.write_text(path.read_text(), encoding)
    assert_refused(tmp_path, "config.json.*UTF-8 without a byte-order mark")


def test_an_unexpected_tensor_is_refused_but_an_old_mask_is_not(tmp_path):
    folder = OTHERS["codegen"].make(tmp_path)
    expected = answer(folder)
    masks = {f"transformer.h.0.attn.{name}": torch.ones(1) for name in ("bias", "masked_bias")}
    edit_tensors(folder, lambda tensors: tensors.update(masks))
    assert answer(folder) == expected
    bias = {"transformer.h.0.attn.q_proj.bias": torch.ones(4)}
    edit_tensors(folder, lambda tensors: tensors.update(bias))
    assert_refused(folder, "q_proj.bias is unexpected")
