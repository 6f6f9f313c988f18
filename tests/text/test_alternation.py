"""Histories that real templates refuse, or render without one of their texts."""

from pathlib import Path

import pytest

from benchmarks import llama_cpp
from tests.support.tokenizers import byte_level
from tokenmill import BadRequestError
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.ollama import in_usual_spelling
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.messages import EarlierCall, Message, ToolDefinition
from tokenmill.text.tokenizer import Tokenizer

STRICT = [
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "IFM-K2-Horizon",
    "meta-llama-Llama-3.1-8B-Instruct",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "NVIDIA-Nemotron-Nano-v2",
    "Qwen3.5-4B",
]
# A letter is a message: system, user, assistant, call, or the tool's result.
HISTORIES = [
    "uu",
    "suu",
    "uctu",
    "suct",
    "suctuctau",
    "s",
    "sa",
    "au",
    "sau",
    "uaau",
    "uactau",
    "sct",
    "tu",
    "uatu",
]
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
WEATHER = ToolDefinition("weather", "The weather.", CITY)


def message(letter, text):
    if letter == "c":
        return Message("assistant", calls=[EarlierCall("call", "weather", {"city": text})])
    return Message(ROLES[letter], [text], call_id="call" if letter == "t" else None)


def renderer(name):
    path = llama_cpp._source() / "models" / "templates" / f"{name}.jinja"
    return renderer_of(path.read_text("utf-8"))


def renderer_of(source):
    tokenizer = Tokenizer(byte_level())
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    template = ChatTemplate({"default": source}, ends, tokenizer)

    def render(history, continues=False, **variables):
        messages = [message(letter, f"text{place}.") for place, letter in enumerate(history)]
        tools = [WEATHER] if "t" in history else []
        return tokenizer.decode(template.encode(messages, variables, tools, continues), False)

    return render


def test_ollamas_gemma3_gets_the_format_that_its_file_lacks():
    def template_of(values):
        metadata = Metadata(Path("blob"), {"general.architecture": "gemma3", **values})
        return in_usual_spelling(metadata)[0].values.get("tokenizer.chat_template")

    of_ollama = {"gemma3.vision.block_count": 27}
    render, original = renderer_of(template_of(of_ollama)), renderer("google-gemma-2-2b-it")
    for history in ["u", "su", "suau", *HISTORIES]:
        assert render(history) == original(history), history
    assert template_of(of_ollama | {"tokenizer.chat_template": "own"}) == "own"
    assert template_of({}) is None


@pytest.mark.parametrize("name", STRICT)
def test_every_text_reaches_the_prompt_once_and_in_order(name):
    render = renderer(name)
    for history in HISTORIES:
        prompt = render(history)
        texts = [f"text{place}." for place in range(len(history))]
        assert [prompt.count(text) for text in texts] == [1] * len(texts), history
        spoken = texts[history.startswith("s") :]
        assert sorted(spoken, key=prompt.index) == spoken, history


def test_neighbours_are_merged_and_a_merged_answer_can_be_continued():
    assert renderer("google-gemma-2-2b-it")("uuaa", continues=True) == (
        "<s><start_of_turn>user\ntext0.\n\ntext1.<end_of_turn>\n"
        "<start_of_turn>model\ntext2.\n\ntext3."
    )


def test_a_template_that_takes_any_order_gets_the_turns_as_they_are():
    assert renderer("Qwen3.5-4B")("uu").count("<|im_start|>user") == 2


def test_no_reasoning_needs_no_level_of_that_name():
    render = renderer("tencent-Hy3")
    assert render("u", reasoning_effort="none") == render("u", reasoning_effort="no_think")
    with pytest.raises(BadRequestError, match="should be no_think/low/high"):
        render("u", reasoning_effort="medium")
