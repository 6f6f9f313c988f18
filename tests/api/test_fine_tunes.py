"""Adapters with whole modules and tokens of their own, beside their base and as the model."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.api.test_lora import PROMPT, adapted
from tests.support.checkpoints import VOCABULARY, edit_json
from tests.support.commands import tokenmill
from tests.support.executors import relative_error
from tests.support.families import FAMILIES
from tests.support.recorder import Recorder
from tests.support.servers import running_server
from tokenmill import BadRequestError, Engine, EngineConfig, ModelLoadError

TABLES = {"modules_to_save": ["embed_tokens", "lm_head"]}
GROWN, SHRUNK = VOCABULARY + 3, VOCABULARY - 5
NEW = VOCABULARY + 1
slow = pytest.mark.slow


def fine_tune(base, folder, family="llama", size=None, added="<new>", **settings):
    """Moves every parameter that PEFT would train, and saves as its trainer does."""
    torch.manual_seed(0)
    model = FAMILIES[family].load(base)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    if size is not None:
        model.resize_token_embeddings(size, mean_resizing=False)
    if size == GROWN:
        tokenizer.add_tokens([f"filler{n}" for n in range(NEW - len(tokenizer))] + [added])
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["v_proj"]} | settings)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def assert_agrees(engine, name, model, tokenizer, text=PROMPT):
    recorder, prompt = Recorder(engine), tokenizer.encode(text)
    reply = engine.completions.create(
        model=name, prompt=text, seed=0, max_tokens=8, ignore_eos=True
    )
    assert reply.usage.prompt_tokens == len(prompt)
    with torch.no_grad():
        expected = model(torch.tensor([prompt + recorder.tokens(0)[:-1]])).logits[0, -8:].numpy()
    logits, past_the_vocabulary = np.split(recorder.logits(0), [expected.shape[1]], axis=1)
    assert relative_error(logits, expected) < 5e-3
    assert (past_the_vocabulary < -1e4).all()


# Gemma ties its head, scales its embedding, and stores its norms less one.
@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("llama", GROWN, TABLES),
        ("gemma", GROWN, {"trainable_token_indices": [NEW, 5]}),
        ("gemma", None, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("qwen3", None, {"modules_to_save": ["norm", "layers.0.mlp.up_proj"]}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("llama", None, TABLES),
                ("llama", SHRUNK, TABLES),
                ("llama", GROWN, {}),
                ("llama", GROWN, {"target_modules": ["embed_tokens", "lm_head"]}),
                ("llama", None, {"trainable_token_indices": {"embed_tokens": [NEW - 9, 70]}}),
                ("llama", None, {"bias": "all"}),
                ("gemma", GROWN, {}),
                ("gemma", GROWN, TABLES),
                ("gemma", GROWN, {"modules_to_save": ["embed_tokens"]}),
                ("gemma", None, {"modules_to_save": ["embed_tokens"]}),
                ("gemma", None, {"modules_to_save": ["lm_head", "input_layernorm"]}),
                (
                    "gemma",
                    GROWN,
                    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
                ),
                ("gemma", None, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
                ("gemma", None, {"target_modules": ["lm_head"]}),
                ("gemma", None, {"trainable_token_indices": [7, 70]}),
                ("phi2", GROWN, TABLES),
                ("gpt2", None, {"target_modules": ["wpe"], "modules_to_save": ["c_attn", "ln_1"]}),
            ]
        ),
    ],
)
def test_logits_equal_pefts(family_folder, tmp_path, family, size, settings):
    base = family_folder(family)
    model, tokenizer = fine_tune(base, tmp_path, family, size, **copy.deepcopy(settings))
    text = PROMPT + " <new> filler1"
    with adapted(tmp_path) as engine:
        assert_agrees(engine, None, model, tokenizer, text)
    with adapted(base, tuned=tmp_path) as engine:
        assert_agrees(engine, "tuned", model, tokenizer, text)


def test_each_adapter_has_its_own_tokens_and_the_base_has_none(family_folder, tmp_path):
    base = family_folder("llama")
    for name in "ab":
        fine_tune(base, tmp_path / name, size=GROWN, added=f"<{name}>", **TABLES)
    options = {"prompt": PROMPT, "temperature": 0, "max_tokens": 4, "logprobs": 1}
    with adapted(base) as engine:
        alone = engine.completions.create(**options).choices[0].logprobs
    with adapted(base, a=tmp_path / "a", b=tmp_path / "b") as engine:
        create = engine.completions.create
        beside = create(**options).choices[0].logprobs
        assert beside.tokens == alone.tokens
        assert beside.token_logprobs == pytest.approx(alone.token_logprobs, abs=1e-6)
        for name in "ab":
            reply = create(model=name, prompt=f"<{name}>", max_tokens=1, logit_bias={NEW: 100})
            assert (reply.usage.prompt_tokens, reply.choices[0].text) == (1, f"<{name}>")
        with pytest.raises(BadRequestError, match="outside the model's vocabulary"):
            create(prompt=[NEW])


@slow
@pytest.mark.parametrize(
    "options",
    [{"device": "torch-cpu"}, {"tensor_parallel_shards": 2}, {"pipeline_parallel_stages": 2}],
)
def test_other_back_ends_agree(family_folder, tmp_path, options):
    base, saved = family_folder("qwen3"), ["embed_tokens", "lm_head", "norm"]
    model, tokenizer = fine_tune(base, tmp_path, "qwen3", GROWN, modules_to_save=saved)
    prompt = tokenizer.encode(PROMPT + "<new>")
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
    options = dict(options)
    device = options.pop("device", "cpu")
    config = EngineConfig(verbose=False, **options)
    with Engine(base, device, engine_config=config, lora={"tuned": tmp_path}) as engine:
        reply = engine.completions.create(
            model="tuned", prompt=prompt, temperature=0, max_tokens=1, logprobs=1
        )
    assert reply.choices[0].logprobs.token_logprobs[0] == pytest.approx(expected, abs=0.02)


def test_an_adapter_may_make_a_classifier_of_its_base(family_folder, tmp_path):
    base = family_folder("qwen3")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(tmp_path)
    with adapted(tmp_path) as engine, torch.no_grad():
        expected = model(torch.tensor([engine.tokenizer.encode(PROMPT)])).logits[0].softmax(0)
        probabilities = engine.classify(input=PROMPT).data[0].probs
    assert probabilities == pytest.approx(expected.tolist(), abs=2e-3)


@slow
def test_an_embedding_models_adapter(family_folder, tmp_path):
    model, tokenizer = fine_tune(family_folder("bert"), tmp_path, "bert", target_modules=["query"])
    with adapted(tmp_path) as engine, torch.no_grad():
        expected = model(torch.tensor([tokenizer.encode(PROMPT)])).last_hidden_state[0].mean(0)
        found = np.array(engine.embeddings.create(input=PROMPT).data[0].embedding)
    difference = found / np.linalg.norm(found) - (expected / expected.norm()).numpy()
    assert np.linalg.norm(difference) < 5e-3


@slow
def test_an_adapter_converts_and_runs_beside_a_gguf_base(family_folder, tmp_path):
    base, folder = family_folder("qwen3"), tmp_path / "adapter"
    model, tokenizer = fine_tune(base, folder, "qwen3", GROWN, **TABLES)
    for source, name in ((base, "base.gguf"), (folder, "merged.gguf")):
        tokenmill("convert", source, "-q", "f32", "-o", tmp_path / name)
    with adapted(tmp_path / "merged.gguf") as engine:
        assert_agrees(engine, None, model, tokenizer, PROMPT + "<new>")
    with adapted(tmp_path / "base.gguf", tuned=folder) as engine:
        assert_agrees(engine, "tuned", model, tokenizer, PROMPT + "<new>")
    with running_server(tmp_path / "base.gguf", "--lora", f"tuned={folder}") as server:
        post = server.http.post
        assert post("/tokenize", json={"model": "tuned", "prompt": "<new>"}).json()["tokens"] == [
            NEW
        ]
        text = post("/detokenize", json={"model": "tuned", "tokens": [NEW]}).json()["prompt"]
        assert text == "<new>"


def test_an_adapter_that_lacks_something_says_what(family_folder, tmp_path):
    base = family_folder("llama")
    model, _ = fine_tune(base, tmp_path, size=GROWN, modules_to_save=["embed_tokens"])
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(ModelLoadError, match=r"adds tokens, but holds no lm_head\.weight"):
        adapted(base, tuned=tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    for name, message in [
        ("/trainer/base", "'/trainer/base' is neither a folder nor a Hub name"),
        ("http://127.0.0.1:1/base", "neither a folder nor a Hub name"),
        (str(tmp_path), "is an adapter too"),
    ]:
        edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=name)
        with pytest.raises(ModelLoadError, match=message):
            adapted(tmp_path)
