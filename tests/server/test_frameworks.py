"""The three dialects side by side, and through LangChain and LiteLLM."""

import os

import anthropic
import ollama
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

from tests.support.checkpoints import SMOL

SYSTEM = {"role": "system", "content": "Answer in one sentence."}
TURNS = [
    {"role": "user", "content": "My name is Ada."},
    {"role": "assistant", "content": "Hello, Ada."},
    {"role": "user", "content": "Why is the sky blue?"},
]
TOO_LONG = [{"role": "user", "content": "word " * 9000}]


@pytest.fixture(scope="module")
def expected(smol_server):
    reply = smol_server.client.chat.completions.create(
        model=SMOL, messages=[SYSTEM, *TURNS], temperature=0, max_tokens=16
    )
    assert "blue" in reply.choices[0].message.content
    return reply.choices[0].message.content


@pytest.fixture(scope="module")
def litellm():
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or importing it would download one.
    import litellm

    return litellm


def test_one_conversation_gives_one_text(smol_server, expected):
    message = anthropic.Anthropic(base_url=smol_server.url, api_key="none").messages.create(
        model=SMOL,
        system=SYSTEM["content"],
        messages=TURNS,
        max_tokens=16,
        extra_body={"temperature": 0},
    )
    options = {"temperature": 0, "num_predict": 16}
    chat = ollama.Client(smol_server.url).chat(SMOL, [SYSTEM, *TURNS], options=options)
    assert message.content[0].text == chat.message.content == expected


@pytest.mark.parametrize("kind", [ChatOpenAI, ChatAnthropic, ChatOllama])
def test_langchain(smol_server, expected, kind):
    url = smol_server.url + "/v1" * (kind is ChatOpenAI)
    limit = {"num_predict": 16} if kind is ChatOllama else {"max_tokens": 16, "api_key": "none"}
    model = kind(model=SMOL, base_url=url, temperature=0, **limit)
    assert model.invoke([SYSTEM, *TURNS]).text == expected
    assert "".join(chunk.text for chunk in model.stream([SYSTEM, *TURNS])) == expected
    if kind is not ChatOllama:  # It has no such error.
        with pytest.raises(ContextOverflowError):
            model.invoke(TOO_LONG)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "ollama_chat"])
def test_litellm(smol_server, expected, litellm, provider):
    def complete(messages, **options):
        url = smol_server.url + "/v1" * (provider == "openai")
        options |= {"api_base": url, "api_key": "none", "temperature": 0, "max_tokens": 16}
        return litellm.completion(f"{provider}/{SMOL}", messages, **options)

    assert complete([SYSTEM, *TURNS]).choices[0].message.content == expected
    chunks = complete([SYSTEM, *TURNS], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    if provider != "ollama_chat":  # It knows no phrase of Ollama's for this.
        with pytest.raises(litellm.ContextWindowExceededError):
            complete(TOO_LONG)
