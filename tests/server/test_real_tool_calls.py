"""Real SmolLM3-3B picks a tool and uses its result, through each dialect's official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import anthropic
import ollama
import pytest
from transformers import AutoTokenizer

from tests.support.peers import q4_k_m_with_llama_cpp
from tests.support.servers import running_server
from tokenmill.loaders.sources.locate import locate

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

MODEL = "SmolLM3-3B"
LIMIT = 1024
# Ollama's client sends the keys in this order, and the template shows them as they come.
CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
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


def ask(server, question, **options):
    messages = [{"role": "user", "content": question}]
    create = server.client.chat.completions.create
    return create(model=MODEL, messages=messages, tools=TOOLS, temperature=0, **options).choices[0]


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


def anthropic_messages(server, messages, thinking, budget=None):
    mode = {"type": "adaptive" if thinking else "disabled"}
    if budget is not None:
        mode = {"type": "enabled", "budget_tokens": budget}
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
            thinking=mode,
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

    # This fills the prefix cache for all four.
    ask(smollm3_server, QUESTION, max_tokens=1, reasoning_effort="medium" if thinking else "none")
    with ThreadPoolExecutor(len(DIALECTS)) as pool:
        return {dialect: pool.submit(converse, dialect) for dialect in DIALECTS}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_it_calls_the_right_tool_and_uses_the_result(conversations, dialect, thinking):
    first, second = conversations[dialect].result()
    assert first.calls == [("get_temperature", {"city": "Oslo"})], first
    assert bool(first.reasoning) == thinking
    assert "37" in second.text, second
    assert second.calls == []
    assert "think>" not in first.text + second.text


def test_every_dialect_gets_the_same_replies(conversations):
    replies = [
        [(turn.reasoning, turn.text, turn.calls) for turn in conversation.result()]
        for conversation in conversations.values()
    ]
    assert replies == replies[:1] * len(DIALECTS)


def test_the_prompt_after_a_result_is_that_of_transformers(smollm3_server, conversations, thinking):
    """The template reads only `content`, so transformers gets the reply as the model wrote it."""
    first, _ = conversations[chat].result()
    question, (message, result) = {"role": "user", "content": QUESTION}, first.history
    call = json.dumps({"name": "get_temperature", "arguments": {"city": "Oslo"}})
    thoughts = f"<think>\n{first.reasoning}\n</think>\n" if thinking else ""
    written = {"role": "assistant", "content": f"{thoughts}<tool_call>\n{call}\n</tool_call>"}
    tokenizer = AutoTokenizer.from_pretrained(locate(f"HuggingFaceTB/{MODEL}"))
    expected = tokenizer.apply_chat_template(
        [question, written, result], TOOLS, add_generation_prompt=True, enable_thinking=thinking
    )
    body = {"model": MODEL, "messages": [question, message.to_dict(), result], "tools": TOOLS}
    body["chat_template_kwargs"] = {"enable_thinking": thinking}
    reply = smollm3_server.http.post("/tokenize", json=body).raise_for_status()
    assert reply.json()["tokens"] == expected["input_ids"]


def test_a_model_that_goes_on_after_its_call_does_not_repeat_it(smollm3_server):
    question = f"{QUESTION} Once you have the result, reply in plain words, without XML."
    choice = ask(smollm3_server, question, max_tokens=120, reasoning_effort="none")
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls"), choice
    assert choice.message.content


def test_a_thinking_budget(smollm3_server):
    budget, message = 8, "\nI must act now."
    fields = {"thinking_token_budget": budget, "reasoning_budget_message": message}
    choice = ask(smollm3_server, QUESTION, max_tokens=120, extra_body=fields)
    assert choice.message.reasoning_content.endswith(message), choice
    assert [call.function.name for call in choice.message.tool_calls] == ["get_temperature"]

    question = [{"role": "user", "content": QUESTION}]
    turn = anthropic_messages(smollm3_server, question, True, budget)
    assert turn.reasoning == choice.message.reasoning_content.removesuffix(message)
    counted = smollm3_server.http.post("/tokenize", json={"content": turn.reasoning}).json()
    # A line break after the opening delimiter is not part of the thoughts' text.
    assert budget - 1 <= len(counted["tokens"]) <= budget
    assert turn.calls == [("get_temperature", {"city": "Oslo"})], turn
