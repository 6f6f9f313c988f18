"""With Ollama's own client."""

import json
from datetime import datetime, timezone

import numpy as np
import ollama
import pytest

from tests.support.checkpoints import HELLO
from tests.support.faults import wait_until
from tests.support.images import about, file_of, noise
from tests.support.tool_templates import WRITERS

GREEDY = {"temperature": 0}


def weather(city: str):
    """The weather in a city."""


@pytest.fixture
def client(theatre):
    return ollama.Client(theatre.url)


def test_thinking_and_calls_whole_and_streamed(theatre, client):
    calls = WRITERS["hermes"]([("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})])
    theatre.will_write(f"<think>\nHm.</think>\n\nOne moment.\n{calls}")
    whole = client.chat("puppet:latest", HELLO, tools=[weather], think=True)
    pieces = list(client.chat("puppet", HELLO, tools=[weather], stream=True))
    assert (whole.message.thinking, whole.message.content) == ("Hm.", "One moment.")
    assert [call.function.arguments["city"] for call in whole.message.tool_calls] == [
        "Oslo",
        "Rome",
    ]
    assert "".join(piece.message.content for piece in pieces) == "One moment."
    assert "".join(piece.message.thinking or "" for piece in pieces) == "Hm."
    assert pieces[-2].message.tool_calls == whole.message.tool_calls
    assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert pieces[-1].prompt_eval_count == whole.prompt_eval_count > 0
    assert 0 < whole.eval_duration < whole.total_duration

    theatre.will_write("Cold.")
    result = {"role": "tool", "tool_name": "weather", "content": "Snow"}
    client.chat("puppet", [*HELLO, whole.message, result], tools=[weather])
    assert '"Rome"' in theatre.puppet.prompt
    assert "Snow" in theatre.puppet.prompt


def test_generate_uses_the_template_unless_raw(theatre, client):
    theatre.will_write("One, two.")
    assert client.generate("puppet", "Count", system="Be brief.").response == "One, two."
    assert theatre.puppet.prompt.startswith("<|im_start|>system:Be brief.")
    reply = client.generate("puppet", "Count", raw=True, options={"stop": [","]})
    assert (theatre.puppet.prompt, reply.response) == ("Count", "One")
    reply = client.generate(
        "translator", "translate English to German: The house is small.", options=GREEDY
    )
    assert reply.response == "Das Haus ist klein."


def test_options_and_format(theatre, client):
    options = {"num_predict": 3, "seed": 5, "repeat_penalty": 1.3, "num_ctx": 64}
    body = {"model": "tiny", "messages": HELLO, "stream": False, "options": options}
    response = theatre.http.post("/api/chat", json=body)
    assert response.headers["x-tokenmill-ignored"] == "options.num_ctx"
    chat = theatre.client.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=3, seed=5, extra_body={"repetition_penalty": 1.3}
    )
    assert response.json()["message"]["content"] == chat.choices[0].message.content
    assert (response.json()["eval_count"], response.json()["done_reason"]) == (3, "length")

    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    schema["additionalProperties"] = False
    reply = client.chat("tiny", HELLO, format=schema, options={"num_predict": 200})
    assert type(json.loads(reply.message.content)["a"]) is bool


def test_an_image_gives_the_text_of_a_chat(theatre, client):
    reply = client.generate("seeing", "this", images=[file_of(noise(0))], options=GREEDY)
    chat = theatre.client.chat.completions.create(
        model="seeing", messages=about(noise(0), "this"), temperature=0
    )
    assert reply.response == chat.choices[0].message.content


def test_embeddings_and_scores(theatre, client):
    expected = theatre.client.embeddings.create(model="embedder", input=["a", "b c"]).data
    vectors = client.embed("embedder", ["a", "b c"]).embeddings
    np.testing.assert_allclose(vectors, [row.embedding for row in expected], atol=1e-6)
    np.testing.assert_allclose(client.embeddings("embedder", "a").embedding, vectors[0], atol=1e-6)
    with pytest.raises(ollama.ResponseError, match="set truncate to true"):
        client.embed("embedder", "a " * 300)
    assert client.embed("embedder", "a " * 300, truncate=True).prompt_eval_count == 256
    pair = {
        "model": "reranker",
        "query": "What is the capital of France?",
        "passage": "Paris is the capital of France.",
    }
    assert theatre.http.post("/api/reranker", json=pair).json()["score"] > 1


def test_listing_and_showing(theatre, client):
    assert client.show("seeing").capabilities == ["completion", "tools", "vision"]
    assert client.show("embedder").capabilities == ["embedding"]
    assert client.show("embedder").modelinfo["bert.embedding_length"] == 384
    listed = {model.model: model for model in client.list().models}
    assert (listed["puppet"].details.family, listed["broken"].size) == ("llama", 0)
    assert theatre.http.get("/api/version").json()["version"].startswith("0.")
    assert theatre.http.head("/").status_code == 200


def test_keep_alive(client):
    def running():
        return {model.model: model.expires_at for model in client.ps().models}

    assert client.generate("tiny", keep_alive="1h30m").done_reason == "load"
    left = running()["tiny"] - datetime.now(timezone.utc)
    assert 5300 < left.total_seconds() <= 5400
    assert client.chat("tiny", keep_alive=0).done_reason == "unload"
    assert "tiny" not in running()
    client.chat("tiny", HELLO, keep_alive=0.1)
    wait_until(lambda: "tiny" not in running())
    client.chat("tiny", HELLO, keep_alive=-1)
    client.chat("tiny", HELLO)
    assert running()["tiny"].year > 2200


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"model": "broken"}, 503, "broken cannot be loaded"),
        ({"options": {"mirostat": 2}}, 400, "mirostat is not supported"),
        ({"options": {"repeat_penalty": -1}}, 400, "options.repeat_penalty"),
        ({"options": {"Seed": 1}}, 400, "Seed must be in lower case"),
        ({"keep_alive": "soon"}, 400, "keep_alive: Input should be seconds"),
        ({"suffix": "a"}, 400, "suffix is not supported"),
        ({"prompt": "a b " * 900}, 400, "maximum context length"),
    ],
)
def test_errors_have_ollamas_shape(client, arguments, status, message):
    with pytest.raises(ollama.ResponseError, match=message) as caught:
        list(client.generate(**{"model": "tiny", "prompt": "a"} | arguments, stream=True))
    assert caught.value.status_code == status
    assert isinstance(caught.value.error, str)
