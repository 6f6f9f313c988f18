"""The real weights of Granite MoE and SmolLM3, from their folders and from llama.cpp's files."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import quiet_engine
from tests.support.peers import q4_k_m_with_llama_cpp
from tests.support.recorder import Recorder
from tests.support.stored import MULTILINGUAL
from tokenmill import AsyncEngine
from tokenmill.loaders.sources.locate import locate

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
TEXT = (
    "The river rises in the mountains of the north, and reaches the sea after some 1,200 "
    "kilometres. Since the Middle Ages its mills have ground the grain of the whole valley, and "
    "its barges have carried salt, timber and wine. Today three dams supply a fifth of the "
    "country's power, and the old towpath is a favourite with cyclists, who ride it in five days."
)
# Tokens of SmolLM3 that no sequence of merges makes.
UNMERGED = " dikkat характер اطلاعات"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCORE_PROMPT = """
import json, sys
from tokenmill import Engine, EngineConfig

config = EngineConfig(verbose=False, max_single_sequence_length=256, max_num_sequence=1)
with Engine(sys.argv[1], "cpu", engine_config=config) as engine:
    prompt = json.loads(sys.argv[2])
    reply = engine.completions.create(prompt=prompt, echo=True, logprobs=1, max_tokens=0)
assert "torch" not in sys.modules
print(json.dumps(reply.choices[0].logprobs.token_logprobs[1:]))
"""


def q4_k_m(name):
    return q4_k_m_with_llama_cpp(locate(name), name.split("/")[1])


def float32_logits(name, tokens):
    """Only one layer is float32 at a time, which halves the memory and changes no number."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def widen(layer, *_):
        layer.float()

    def narrow(layer, *_):
        layer.bfloat16()

    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def float32_logprobs(name, tokens):
    logprobs = float32_logits(name, tokens)[:-1].log_softmax(-1)
    return logprobs.gather(1, torch.tensor(tokens)[1:, None])[:, 0].numpy()


@pytest.mark.parametrize(
    ("device", "split"),
    [
        ("torch-cpu", {}),
        ("vulkan", {}),
        ("torch-cpu", {"cpu_moe": True}),
        ("torch-cpu", {"gpu_layers": 12, "cpu_moe_layers": 18}),
    ],
)
def test_granite_gives_transformers_words(device, split):
    """A reply is the greedy one if each of its tokens is the likeliest after those before."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    prompt = tokenizer.encode("The three largest cities of France are")
    with quiet_engine(GRANITE, device=device, max_single_sequence_length=256, **split) as engine:
        assert (" on cpu " in engine.device) == bool(split)
        reply = engine.completions.create(prompt=prompt, temperature=0, max_tokens=12)
    words = tokenizer.encode(reply.choices[0].text)
    assert len(words) == 12
    logits = float32_logits(GRANITE, prompt + words)
    assert logits[len(prompt) - 1 : -1].argmax(dim=1).tolist() == words
    assert "Paris" in reply.choices[0].text


@pytest.mark.parametrize("name", [GRANITE, SMOLLM3])
def test_log_probabilities_equal_transformers_without_torch(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)[:72]
    assert len(tokens) == 72
    command = [sys.executable, "-c", SCORE_PROMPT, name, json.dumps(tokens)]
    own = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    largest = np.abs(own - float32_logprobs(name, tokens)).max()
    print(f"{name}: the largest difference is {largest:.4f}")
    assert largest < 0.1


@pytest.mark.parametrize("name", [GRANITE, SMOLLM3])
def test_q4_k_m_chats(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": MULTILINGUAL},
        {"role": "assistant", "content": "Hello."},
        *QUESTION,
    ]
    with quiet_engine(q4_k_m(name), max_single_sequence_length=1024) as engine:
        for text in (TEXT, MULTILINGUAL, UNMERGED, " ".join(tokenizer.all_special_tokens)):
            assert engine.tokenizer.encode(text) == tokenizer.encode(text)
        for messages in (QUESTION, history):
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            assert engine.conv_template.encode(messages) == expected["input_ids"]

        variables = {"enable_thinking": False}
        reply = engine.chat.completions.create(
            messages=QUESTION, temperature=0, max_tokens=80, chat_template_kwargs=variables
        )
    expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, **variables)
    assert reply.usage.prompt_tokens == len(expected["input_ids"])
    print(reply.choices[0].message)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"


def test_smollm3_thinks_apart_from_its_answer():
    with quiet_engine(q4_k_m(SMOLLM3), max_single_sequence_length=1024) as engine:
        reply = engine.chat.completions.create(messages=QUESTION, temperature=0, max_tokens=600)
    message = reply.choices[0].message
    print(message)
    assert "France" in message.reasoning_content
    assert "Paris" in message.content
    assert "think>" not in message.content + message.reasoning_content


@pytest.mark.parametrize("is_gguf", [False, True], ids=["bf16", "Q4_K_M"])
def test_granite_gives_the_same_bits_alone_in_a_batch_and_in_chunks(is_gguf):
    model, prompts = q4_k_m(GRANITE) if is_gguf else GRANITE, [TEXT, TEXT[40:130], "Hello"]

    async def bits(engine, indices):
        engine.reset()
        recorder = Recorder(engine)
        options = {"max_tokens": 6, "ignore_eos": True, "temperature": 1}
        await asyncio.gather(
            *(engine.completions.create(prompt=prompts[n], seed=n, **options) for n in indices)
        )
        assert all(len(recorder.logits(n)) == 6 for n in indices)
        return [recorder.logits(n).tobytes() for n in indices]

    limits = {"max_single_sequence_length": 256, "max_num_sequence": 3}
    with quiet_engine(model, AsyncEngine, "cpu", prefill_chunk_size=256, **limits) as engine:
        alone = [asyncio.run(bits(engine, [index]))[0] for index in range(3)]
        assert asyncio.run(bits(engine, range(3))) == alone
    with quiet_engine(model, AsyncEngine, "cpu", None, 1, prefill_chunk_size=7, **limits) as engine:
        assert asyncio.run(bits(engine, range(3))) == alone


@pytest.mark.parametrize(("name", "quantization"), [(GRANITE, "q8"), (SMOLLM3, "q4")])
def test_the_chat_command(name, quantization):
    command = [sys.executable, "-m", "tokenmill", "chat", name, "-q", quantization]
    line = "What is the capital of France?\n"
    result = subprocess.run(command, input=line, capture_output=True, text=True)
    print(result.stderr, result.stdout)
    assert result.returncode == 0
    assert "Paris" in result.stdout
