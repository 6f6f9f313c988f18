"""Real SmolLM3-3B picks a tool and uses its result, through each dialect's official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import anthropic
import ollama
import pytest

from tests.support.peers import q4_k_m_with_llama_cpp
from tests.support.servers import running_server
from tokenmill.loaders.sources.locate import locate

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

MODEL = "SmolLM3-3B"
LIMIT = 1024
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [
    {"name": "get_time", "description": "Get the time in a city.", "parameters": CITY},
    {"name": "get_temperature", "description": "Get a city's temperature.", "parameters": CITY},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
QUESTION = "How warm is it in Oslo?"
RESULT = '{"city": "Oslo", "celsius": 37}'  # Too warm to be a guess.


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list
    history: list
    """The reply and the results of its calls, as the next request holds them."""


def chat(server, messages, thinking):
    reply = server.client.chat.completions.create(
        model=MODEL,
        messages=messages,
        tools=TOOLS,
        tool_choice="auto",
        temperature=0,
        max_tokens=LIMIT,
        reasoning_effort="medium" if thinking else "none",
    )
    message = reply.choices[0].message
    calls = message.tool_calls or []
    return Turn(
        getattr(message, "reasoning_content", None) or "",
        message.content or "",
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        [message, *({"role": "tool", "tool_call_id": c.id, "content": RESULT} for c in calls)],
    )


def responses(server, messages, thinking):
    reply = server.client.responses.create(
        model=MODEL,
        input=messages,
        tools=[{"type": "function", **function} for function in FUNCTIONS],
        tool_choice="auto",
        temperature=0,
        max_output_tokens=LIMIT,
        reasoning={"effort": "medium" if thinking else "none"},
    )
    calls = [item for item in reply.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        for call in calls
    ]
    return Turn(
        "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
        reply.output_text,
        [(call.name, json.loads(call.arguments)) for call in calls],
        [*reply.output, *results],
    )


def anthropic_messages(server, messages, thinking):
    tools = [
        {"name": function["name"], "description": function["description"], "input_schema": CITY}
        for function in FUNCTIONS
    ]
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        blocks = client.messages.create(
            model=MODEL,
            messages=messages,
            tools=tools,
            tool_choice={"type": "auto"},
            max_tokens=LIMIT,
            thinking={"type": "adaptive" if thinking else "disabled"},
            extra_body={"temperature": 0},
        ).content
    calls = [block for block in blocks if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    return Turn(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(call.name, call.input) for call in calls],
        [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}],
    )


def ollama_chat(server, messages, thinking):
    options = {"temperature": 0, "num_predict": LIMIT}
    client = ollama.Client(server.url)
    message = client.chat(MODEL, messages, tools=TOOLS, think=thinking, options=options).message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    results = [{"role": "tool", "tool_name": name, "content": RESULT} for name, _ in calls]
    return Turn(message.thinking or "", message.content or "", calls, [message, *results])


DIALECTS = [chat, responses, anthropic_messages, ollama_chat]


@pytest.fixture(scope="module")
def smollm3_server():
    file = q4_k_m_with_llama_cpp(locate(f"HuggingFaceTB/{MODEL}"), MODEL)
    with running_server(file, "--served-model-name", MODEL) as server:
        yield server


@pytest.fixture(scope="module", params=[False, True], ids=["not thinking", "thinking"])
def thinking(request):
    return request.param


@pytest.fixture(scope="module")
def conversations(smollm3_server, thinking):
    """They run together, since a batch of four costs little more than one."""

    def converse(dialect):
        question = {"role": "user", "content": QUESTION}
        first = dialect(smollm3_server, [question], thinking)
        return first, dialect(smollm3_server, [question, *first.history], thinking)

    with ThreadPoolExecutor(len(DIALECTS)) as pool:
        return {dialect: pool.submit(converse, dialect) for dialect in DIALECTS}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_it_calls_the_right_tool_and_uses_the_result(conversations, dialect, thinking):
    first, second = conversations[dialect].result()
    assert first.calls == [("get_temperature", {"city": "Oslo"})], first
    assert bool(first.reasoning) == thinking
    if thinking and second.calls:
        pytest.xfail("The thinking model answers the result by repeating its call.")
    assert "37" in second.text, second
    assert second.calls == []
    assert "think>" not in first.text + second.text
