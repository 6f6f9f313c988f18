"""The soak's kinds of request. Each checks its answer."""

import asyncio
import contextlib
import json
from random import Random

import httpx

CHAT, EMBEDDER = "chat", "embedder"
POOL_TOKENS = 1024
_WORDS = ["river", "stone", "mill", "light", "grain", "wheel", "north", "bread", "the", "of", "é"]
_first_replies: dict[int, object] = {}


def _text(random: Random, fewest: int, most: int) -> str:
    return " ".join(random.choices(_WORDS, k=random.randint(fewest, most)))


def _question(random: Random, **options: object) -> dict:
    messages = [{"role": "user", "content": f"Write about this: {_text(random, 3, 60)}"}]
    return {"model": CHAT, "messages": messages, "max_tokens": random.randint(1, 120), **options}


def _fresh_schema(random: Random) -> dict:
    """Never the same twice, so that the cache of grammars has to forget."""
    name = f"count_{random.randrange(10**6)}"
    properties = {name: {"type": "integer", "minimum": 0, "maximum": 99}}
    return {"type": "object", "properties": properties, "required": [name]}


async def _post(client: httpx.AsyncClient, path: str, body: dict) -> dict:
    response = await client.post(path, json=body)
    assert response.status_code == 200, f"{response.status_code} {response.text}"
    return response.json()


async def complete(client: httpx.AsyncClient, prompt: list[int], **options: object) -> dict:
    body = {"model": CHAT, "prompt": prompt, "ignore_eos": True, **options}
    reply = await _post(client, "/v1/completions", body)
    assert reply["usage"]["completion_tokens"] == options["max_tokens"], reply["usage"]
    return reply["choices"][0]


async def chat(client: httpx.AsyncClient, random: Random) -> None:
    count = random.choice([1, 1, 2])
    reply = await _post(client, "/v1/chat/completions", _question(random, n=count, stop=["\n\n"]))
    assert len(reply["choices"]) == count


async def stream(client: httpx.AsyncClient, random: Random) -> None:
    path, ending = random.choice(
        [("/v1/chat/completions", "[DONE]"), ("/v1/messages", '"message_stop"}')]
    )
    response = await client.post(path, json=_question(random, stream=True))
    assert response.text.rstrip().endswith(ending), response.text[-300:]


async def schema(client: httpx.AsyncClient, random: Random) -> None:
    wanted = _fresh_schema(random)
    form = {"type": "json_schema", "json_schema": {"name": "count", "schema": wanted}}
    body = _question(random, response_format=form, max_tokens=60)
    (choice,) = (await _post(client, "/v1/chat/completions", body))["choices"]
    assert list(json.loads(choice["message"]["content"])) == wanted["required"]


async def tool(client: httpx.AsyncClient, random: Random) -> None:
    wanted = _fresh_schema(random)
    tools = [{"type": "function", "function": {"name": "count", "parameters": wanted}}]
    body = _question(
        random, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=100
    )
    (choice,) = (await _post(client, "/v1/chat/completions", body))["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert list(json.loads(call["function"]["arguments"])) == wanted["required"]


async def embeddings(client: httpx.AsyncClient, random: Random) -> None:
    texts = [_text(random, 1, 100) for _ in range(random.randint(1, 8))]
    reply = await _post(client, "/v1/embeddings", {"model": EMBEDDER, "input": texts})
    assert len(reply["data"]) == len(texts)


async def long_prompt(client: httpx.AsyncClient, random: Random) -> None:
    length = random.randint(POOL_TOKENS // 2, POOL_TOKENS - 64)
    await complete(client, random.choices(range(1000, 30000), k=length), max_tokens=32)


async def overlong_prompt(client: httpx.AsyncClient, random: Random) -> None:
    body = {"model": CHAT, "prompt": _text(random, POOL_TOKENS, 9 * POOL_TOKENS)}
    response = await client.post("/v1/completions", json=body)
    assert response.json()["error"]["code"] == "context_length_exceeded", response.text


async def disconnect(client: httpx.AsyncClient, random: Random) -> None:
    """While it waits, in its prompt or in its reply."""
    body = _question(random, stream=random.random() < 0.5, max_tokens=800, ignore_eos=True)
    with contextlib.suppress(asyncio.TimeoutError):
        sending = client.post("/v1/chat/completions", json=body)
        (await asyncio.wait_for(sending, random.uniform(0.01, 4))).raise_for_status()


async def repeated(client: httpx.AsyncClient, random: Random) -> None:
    """A seeded reply is the same down to its logprobs, whatever else runs."""
    seed = random.randrange(4)
    reply = await complete(client, list(range(500, 560)), max_tokens=40, seed=seed, logprobs=1)
    assert _first_replies.setdefault(seed, reply) == reply


# With how often each is sent.
KINDS = {
    chat: 4,
    stream: 4,
    schema: 2,
    tool: 2,
    embeddings: 3,
    long_prompt: 1,
    overlong_prompt: 1,
    disconnect: 4,
    repeated: 2,
}
