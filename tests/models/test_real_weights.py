"""SmolLM2-135M-Instruct beside transformers."""

import pytest
import torch
import transformers

from tests.support.checkpoints import quiet_engine


@pytest.fixture(scope="module")
def oracle(smol_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(smol_folder)


@pytest.mark.parametrize(
    "question",
    [
        "What is the meaning of life?",
        pytest.param("请用中文介绍一下北京。", marks=pytest.mark.slow),
        pytest.param("Write a Python function to add.", marks=pytest.mark.slow),
    ],
)
def test_greedy_text_equals_float32(smol, oracle, question):
    model, tokenizer = oracle
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    prompt_tokens = inputs["input_ids"].shape[1]
    output = model.generate(**inputs, max_new_tokens=64, do_sample=False)[0, prompt_tokens:]
    expected = tokenizer.decode(output, skip_special_tokens=True)

    options = {"messages": messages, "temperature": 0, "max_tokens": 64}
    reply = smol.chat.completions.create(**options)
    assert reply.choices[0].message.content == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        prompt_tokens,
        len(output),
    )
    stream = smol.chat.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == expected


@pytest.mark.slow
def test_repetition_penalty_equals_transformers(smol, oracle):
    model, tokenizer = oracle
    inputs = tokenizer("one two one two one", return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=24, do_sample=False, repetition_penalty=1.4)
    reply = smol.completions.create(
        prompt="one two one two one",
        echo=True,
        temperature=0,
        max_tokens=24,
        repetition_penalty=1.4,
    )
    assert reply.choices[0].text == tokenizer.decode(output[0], skip_special_tokens=True)


def test_prompt_logprobs_equal_transformers(smol, oracle):
    model, tokenizer = oracle
    text = "The capital of France is Paris, and the capital of Japan is Tokyo. " * 4
    ids = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    choice = smol.completions.create(prompt=text, echo=True, logprobs=1, max_tokens=0).choices[0]
    assert choice.text == text
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=0.02)
    spelled = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all(text.startswith(token, offset) for token, offset in spelled)


@pytest.mark.parametrize("quantization", ["q8", "q4"])
def test_quantized_models_still_know_things(smol_folder, quantization):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with quiet_engine(smol_folder, quantization=quantization) as engine:
        reply = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content
