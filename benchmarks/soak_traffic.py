"""The soak's kinds of request. Each checks its answer."""

import asyncio
import contextlib
import functools
import json
from random import Random

import httpx

from benchmarks.pictures import question as picture_question
from benchmarks.recordings import as_wav, story, word_errors
from benchmarks.soak_models import (
    CHAT,
    EMBEDDER,
    EXPERTS,
    HYBRID,
    HYBRID_VOCABULARY,
    POOL_TOKENS,
    SPEECH,
    VISION,
)

# With how often each is asked. The mixture of experts is the slowest.
TEXT_MODELS = {CHAT: 3, HYBRID: 2, EXPERTS: 1}
_BATCH_ROWS = 8
_WORDS = ["river", "stone", "mill", "light", "grain", "wheel", "north", "bread", "the", "of", "é"]
_first_replies: dict[tuple, object] = {}


def _check_is_unchanged(reply: object, *request: object) -> None:
    first = _first_replies.setdefault(request, reply)
    assert reply == first, f"{request} gave {first}, and now {reply}"


def _text_model(random: Random) -> str:
    return random.choices(list(TEXT_MODELS), list(TEXT_MODELS.values()))[0]


def _text(random: Random, fewest: int, most: int) -> str:
    return " ".join(random.choices(_WORDS, k=random.randint(fewest, most)))


def _question(random: Random, **options: object) -> dict:
    messages = [{"role": "user", "content": f"Write about this: {_text(random, 3, 60)}"}]
    body = {"model": _text_model(random), "messages": messages}
    return body | {"max_tokens": random.randint(1, 120), **options}


def _fresh_schema(random: Random) -> dict:
    """Never the same twice, so that the cache of grammars has to forget."""
    name = f"count_{random.randrange(10**6)}"
    properties = {name: {"type": "integer", "minimum": 0, "maximum": 99}}
    return {"type": "object", "properties": properties, "required": [name]}


async def _post(client: httpx.AsyncClient, path: str, body: dict) -> dict:
    response = await client.post(path, json=body)
    assert response.status_code == 200, f"{response.status_code} {response.text}"
    return response.json()


async def complete(
    client: httpx.AsyncClient, model: str, prompt: list[int], **options: object
) -> dict:
    body = {"model": model, "prompt": prompt, "ignore_eos": True, **options}
    reply = await _post(client, "/v1/completions", body)
    assert reply["usage"]["completion_tokens"] == options["max_tokens"], reply["usage"]
    return reply["choices"][0]


async def echo_vocabulary(client: httpx.AsyncClient) -> None:
    """The server keeps each token's text, and a model of random weights goes on finding more."""
    length = POOL_TOKENS // 2
    for start in range(0, HYBRID_VOCABULARY, length):
        prompt = list(range(start, start + length))
        await complete(client, HYBRID, prompt, max_tokens=1, echo=True)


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
    body = _question(random, response_format=form, max_tokens=100)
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
    prompt = random.choices(range(1000, 30000), k=length)
    await complete(client, _text_model(random), prompt, max_tokens=32)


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
    model, seed = _text_model(random), random.randrange(4)
    reply = await complete(client, model, **_seeded_options(seed))
    _check_is_unchanged(reply, model, seed)


def _seeded_options(seed: int) -> dict:
    return {"prompt": list(range(500, 560)), "max_tokens": 40, "seed": seed, "logprobs": 1}


async def picture(client: httpx.AsyncClient, random: Random) -> None:
    """Half of the pictures are new, and the others must get the reply that they got before."""
    is_new = random.random() < 0.5
    seed = random.randrange(10**9 if is_new else 3)
    messages = picture_question(seed, 320, 240, detail="low")
    body = {"model": VISION, "messages": messages, "max_tokens": 12, "temperature": 0}
    (choice,) = (await _post(client, "/v1/chat/completions", body | {"logprobs": True}))["choices"]
    assert choice["message"]["content"]
    if not is_new:
        _check_is_unchanged(choice, VISION, seed)


@functools.cache
def _recording(seconds: int) -> tuple[str, bytes]:
    text, samples = story(seconds)
    return text, as_wav(samples)


async def transcription(client: httpx.AsyncClient, random: Random) -> None:
    seconds = random.choice([4, 12, 40])  # The longest needs two of Whisper's windows.
    text, wav = _recording(seconds)
    form = {"model": SPEECH, "language": "en"}
    response = await client.post("/v1/audio/transcriptions", data=form, files={"file": wav})
    heard = response.raise_for_status().json()["text"]
    assert word_errors(text, heard) < len(text.split()) / 2, heard
    _check_is_unchanged(heard, SPEECH, seconds)


async def batch_job(client: httpx.AsyncClient, random: Random) -> None:
    """Each row comes back once, in order, with the reply that `repeated` gets."""
    model, route = _text_model(random), "/v1/completions"
    rows = []
    for row in range(_BATCH_ROWS):
        body = {"model": model, "ignore_eos": True, **_seeded_options(row % 4)}
        rows.append(json.dumps({"custom_id": str(row), "url": route, "body": body}))
    files = {"file": ("rows.jsonl", "\n".join(rows))}
    upload = await client.post("/v1/files", data={"purpose": "batch"}, files=files)
    start = {"input_file_id": upload.raise_for_status().json()["id"], "endpoint": route}
    job = await _post(client, "/v1/batches", start | {"completion_window": "24h"})
    while job["status"] not in ("completed", "failed", "cancelled"):
        await asyncio.sleep(1)
        job = (await client.get(f"/v1/batches/{job['id']}")).raise_for_status().json()
    assert job["request_counts"]["completed"] == _BATCH_ROWS, job
    output = await client.get(f"/v1/files/{job['output_file_id']}/content")
    results = [json.loads(line) for line in output.content.splitlines()]
    assert [int(one["custom_id"]) for one in results] == list(range(_BATCH_ROWS))
    for row, result in enumerate(results):
        _check_is_unchanged(result["response"]["body"]["choices"][0], model, row % 4)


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
    repeated: 3,
    picture: 1,
    transcription: 1,
    batch_job: 0.3,
}
