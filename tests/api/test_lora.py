"""Adapters saved by PEFT."""

import asyncio
import json

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.support.checkpoints import HELLO, edit_json, quiet_engine
from tests.support.executors import relative_error
from tests.support.families import FAMILIES
from tests.support.recorder import Recorder
from tests.support.servers import running_server
from tests.support.tokenizers import CORPUS
from tokenmill import (
    AsyncEngine,
    BadRequestError,
    ConfigError,
    Engine,
    EngineConfig,
    ModelLoadError,
)

PROMPT = CORPUS[0] * 2
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"v_proj": 3},
    "alpha_pattern": {"layers.1.*down_proj": 1},
}


def make_adapter(base, folder, family="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
        | settings
    )
    model = peft.get_peft_model(FAMILIES[family].load(base), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def adapted(base, kind=Engine, quantization=None, **lora):
    return kind(
        base, engine_config=EngineConfig(verbose=False), lora=lora, quantization=quantization
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", PATTERNS),
        ("llama", {"target_modules": ["v_proj", "lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gpt_neox", {}),
        ("phi3", {}),
        ("mixtral", {"target_modules": ["q_proj", "o_proj"]}),
    ],
)
def test_logits_equal_pefts(family_folder, tmp_path, family, settings):
    model = make_adapter(family_folder(family), tmp_path, family, **settings)
    with adapted(family_folder(family), tuned=tmp_path) as engine:
        recorder = Recorder(engine)
        engine.completions.create(
            model="tuned", prompt=PROMPT, seed=0, max_tokens=8, ignore_eos=True
        )
        tokens = torch.tensor([engine.tokenizer.encode(PROMPT) + recorder.tokens(0)[:-1]])
    with torch.no_grad():
        assert relative_error(recorder.logits(0), model(tokens).logits[0, -8:].numpy()) < 5e-3
        with model.disable_adapter():
            assert relative_error(recorder.logits(0), model(tokens).logits[0, -8:].numpy()) > 0.05


@pytest.mark.parametrize("quantization", [None, "q4"])
def test_adapters_share_a_batch_but_no_pages(family_folder, tmp_path, quantization):
    base, names = family_folder("llama"), ["a", None, "b", "a"]
    make_adapter(base, tmp_path / "a")
    make_adapter(base, tmp_path / "b", seed=1, r=7, target_modules=["q_proj", "up_proj"])

    async def ask(engine, names):
        options = {
            "prompt": PROMPT,
            "temperature": 0,
            "max_tokens": 40,
            "ignore_eos": True,
            "logprobs": 1,
        }
        replies = await asyncio.gather(
            *(engine.completions.create(model=name, **options) for name in names)
        )
        return [reply.choices[0].logprobs.token_logprobs for reply in replies]

    with adapted(base, AsyncEngine, quantization, a=tmp_path / "a", b=tmp_path / "b") as engine:
        together = asyncio.run(ask(engine, names))
        assert any(
            "batch_size=3" in key or "batch_size=4" in key
            for key in asyncio.run(engine.metrics())["decode_time_by_batch_size"]
        )
        for name, expected in zip(names, together, strict=True):
            engine.reset()
            assert asyncio.run(ask(engine, [name])) == [expected]
    with adapted(base, AsyncEngine, quantization) as engine:
        np.testing.assert_array_equal(asyncio.run(ask(engine, [None]))[0], together[1])
    assert together[0] != together[1] != together[2]


@pytest.mark.parametrize("shards", [None, 2])
def test_the_option_adapter_merges_it_into_the_named_base(family_folder, tmp_path, shards):
    base = family_folder("llama")
    model = make_adapter(base, tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/on/another/machine")
    with quiet_engine(base, adapter=tmp_path, tensor_parallel_shards=shards) as engine:
        tokens = engine.tokenizer.encode(PROMPT)
        reply = engine.completions.create(prompt=tokens, echo=True, logprobs=0, max_tokens=0)
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    expected = logprobs[range(len(tokens) - 1), tokens[1:]].tolist()
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.02)


def test_a_server_offers_each_adapter_as_a_model(family_folder, tmp_path):
    base = family_folder("llama")
    make_adapter(base, tmp_path)
    with running_server(
        base, "--served-model-name", "base", "--lora", f"tuned={tmp_path}"
    ) as server:
        assert [model.id for model in server.client.models.list()] == ["base", "tuned"]
        texts = set()
        for name in ("base", "tuned"):
            options = {"model": name, "temperature": 0}
            chat = server.client.chat.completions.create(
                messages=[{"role": "user", "content": "Hi"}], max_tokens=16, **options
            )
            response = server.client.responses.create(input="Hi", max_output_tokens=16, **options)
            assert (chat.model, response.model, response.output_text) == (
                name,
                name,
                chat.choices[0].message.content,
            )
            texts.add(response.output_text)
    assert len(texts) == 2


def test_what_would_run_wrongly_is_refused(family_folder, tmp_path):
    base = family_folder("llama")
    make_adapter(base, tmp_path)
    with (
        adapted(base, tuned=tmp_path) as engine,
        pytest.raises(BadRequestError, match="adapters: tuned"),
    ):
        engine.completions.create(model="tunde", prompt="a")
    for family, message in (("qwen3", "has the shape"), ("gpt2", "adapts no layer")):
        with pytest.raises(ModelLoadError, match=message):
            adapted(family_folder(family), tuned=tmp_path)
    with pytest.raises(ConfigError, match="needs a decoder"):
        adapted(family_folder("t5"), tuned=tmp_path)
    edit_json(tmp_path / "adapter_config.json", use_dora=True)
    with pytest.raises(ModelLoadError, match="use_dora True is not supported"):
        adapted(base, tuned=tmp_path)


def test_an_adapter_brings_its_template_end_tokens_and_settings(tiny, tmp_path):
    model = make_adapter(tiny, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = "Q: {{ messages[0].content }}{{ eos_token }}A:"
    tokenizer.eos_token = "<unk>"
    tokenizer.save_pretrained(tmp_path)
    settings = {"do_sample": False, "max_new_tokens": 6, "repetition_penalty": 1.7}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    prompt = tokenizer.apply_chat_template(HELLO)["input_ids"]
    expected = model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :]
    with adapted(tiny, tuned=tmp_path) as engine:
        create = engine.chat.completions.create
        assert engine.conv_template.encode(HELLO, model="tuned") == prompt
        reply = create(model="tuned", messages=HELLO)
        assert reply.usage.prompt_tokens == len(prompt)
        assert reply.choices[0].message.content == engine.tokenizer.decode(expected.tolist())
        ending = {"messages": HELLO, "max_tokens": 3, "logit_bias": {0: 100}}
        assert create(model="tuned", **ending).usage.completion_tokens == 1
        base = create(**ending).usage
        assert base.completion_tokens == 3
        assert base.prompt_tokens == len(engine.conv_template.encode(HELLO)) != len(prompt)


def test_routes_use_an_adapters_template_where_the_base_has_none(tiny_copy, tmp_path):
    make_adapter(tiny_copy, tmp_path / "adapter")
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    (tmp_path / "adapter/chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    with running_server(tiny_copy, "--lora", f"tuned={tmp_path}/adapter") as server:

        def post(route, **fields):
            return server.http.post(route, json={"model": "tuned", **fields}).json()

        expected = post("/tokenize", prompt="Q: Hello A:")["tokens"]
        assert post("/tokenize", messages=HELLO)["tokens"] == expected
        reply = post("/api/generate", prompt="Hello", stream=False, options={"num_predict": 1})
        assert reply["prompt_eval_count"] == len(expected)
