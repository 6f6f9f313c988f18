"""With Ollama's own client."""

import json
from datetime import datetime, timezone

import numpy as np
import ollama
import pytest

from tests.support.checkpoints import HELLO, SMOL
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
    options = {"num_predict": 3, "seed": 5, "repeat_penalty": 1.3, "num_gpu": 0}
    body = {"model": "tiny", "messages": HELLO, "stream": False, "options": options}
    response = theatre.http.post("/api/chat", json=body)
    assert response.headers["x-tokenmill-ignored"] == "options.num_gpu"
    chat = theatre.client.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=3, seed=5, extra_body={"repetition_penalty": 1.3}
    )
    assert response.json()["message"]["content"] == chat.choices[0].message.content
    assert (response.json()["eval_count"], response.json()["done_reason"]) == (3, "length")

    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    schema["additionalProperties"] = False
    reply = client.chat("tiny", HELLO, format=schema, options={"num_predict": 200})
    assert type(json.loads(reply.message.content)["a"]) is bool


def test_what_ollama_passes_over_is_named_and_changes_nothing(theatre):
    def generate(options, **fields):
        body = {"model": "tiny", "prompt": "a", "stream": False, "options": options, **fields}
        response = theatre.http.post("/api/generate", json=body).raise_for_status()
        return response.json()["response"], response.headers.get("x-tokenmill-ignored")

    text, _ = generate({"seed": 5, "top_k": 0, "top_p": 1})
    loose = {"seed": 5.5, "top_k": -7, "top_p": 1.5, "num_predict": 0, "num_ctx": 0, "stop": [""]}
    retired = {"mirostat": 2, "tfs_z": 0.5, "Seed": 1}
    assert generate(loose | retired | {"typical_p": 2}, top_logprobs=2, shift=True) == (
        text,
        "options.mirostat,options.tfs_z,options.Seed,top_logprobs,shift",
    )
    assert generate({"temperature": -1, "mirostat": 0})[0] == generate(GREEDY)[0]
    assert generate({"typical_p": 0, "seed": 5}) == generate({"typical_p": 1e-9, "seed": 5})


def test_names_fields_and_roles_have_no_letter_case(theatre):
    theatre.will_write("Cold.")
    call = {"Function": {"Name": "weather", "Arguments": {"City": "Oslo"}}}
    as_go_writes_it = {"type": "", "properties": None}
    body = {
        "Model": "PUPPET:Latest",
        "Stream": False,
        "Messages": [
            {"Role": "User", "Content": "Hello"},
            {"Role": "ASSISTANT", "Tool_Calls": [call]},
            {"Role": "Tool", "Content": "Snow"},
        ],
        "Tools": [{"Function": {"Name": "weather", "Parameters": as_go_writes_it}}],
    }
    reply = theatre.http.post("/api/chat", json=body).raise_for_status().json()
    assert (reply["model"], reply["message"]["content"]) == ("PUPPET:Latest", "Cold.")
    assert all(text in theatre.puppet.prompt for text in ("Hello", '"City"', "Snow"))


def test_a_context_continues_the_conversation(theatre, client):
    theatre.will_write("Hello, Ada.")
    first = client.generate("puppet", "I am Ada.")
    *_, streamed = client.generate("puppet", "I am Ada.", stream=True)
    assert streamed.context == first.context
    second = client.generate("puppet", "Who am I?", context=first.context)
    continued = theatre.puppet.prompt
    texts = {"user": "I am Ada.", "assistant": "Hello, Ada."}
    turns = [{"role": role, "content": text} for role, text in texts.items()]
    client.chat("puppet", [*turns, {"role": "user", "content": "Who am I?"}])
    assert continued == theatre.puppet.prompt
    assert second.context[: len(first.context)] == first.context
    assert client.generate("puppet", "a", raw=True, suffix="", context=[]).context is None
    client.generate("puppet", "Count", template="{{ .Prompt }}")
    assert theatre.puppet.prompt == "Count"


def test_a_reply_that_spells_a_control_token_stays_text_in_its_context(theatre, client):
    def openings(reply):
        theatre.will_write(reply)
        return client.generate("puppet", "a").context.count(opening)

    body = {"model": "puppet", "prompt": "<|im_start|>", "add_special_tokens": False}
    (opening,) = theatre.http.post("/tokenize", json=body).json()["tokens"]
    assert openings("One <|im_start|> two.") == openings("One two.") == 2


def test_a_context_may_precede_an_image(client):
    def answer(seed):
        asked = {"images": [file_of(noise(seed))], "options": GREEDY, "logprobs": True}
        return client.generate("seeing", "this", context=[5, 6, 7], **asked)

    one, other = answer(0), answer(1)
    assert one.logprobs != other.logprobs
    assert one.context[:3] == [5, 6, 7]
    assert min(one.context) >= 0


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
    for path in ("/", "/api/tags", "/api/version"):
        assert theatre.http.head(path).status_code == 200
    assert client.pull("tiny").status == "success"
    assert [step.status for step in client.pull("tiny", stream=True)] == ["success"]
    with pytest.raises(ollama.ResponseError, match="does not exist"):
        client.pull("other")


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
        ({"options": {"typical_p": "low"}}, 400, "options.typical_p"),
        ({"options": {"repeat_penalty": -1}}, 400, "options.repeat_penalty"),
        ({"options": {"min_tokens": 3, "num_predict": 2}}, 400, "than options.num_predict"),
        ({"options": {"top_k": "many"}}, 400, "options.top_k: Input should be a number"),
        ({"template": "Q: {{ .Prompt }}"}, 400, "template may only be"),
        ({"context": [1, 10**9]}, 400, "^context: the token id 1000000000 is outside"),
        ({"context": [1], "raw": True}, 400, "neither raw nor suffix"),
        ({"prompt": "a b " * 9, "options": {"num_ctx": 8}}, 400, "options.num_ctx sets that limit"),
        ({"keep_alive": "soon"}, 400, "keep_alive: Input should be seconds"),
        ({"suffix": "a"}, 400, "suffix needs a model that was trained"),
        ({"prompt": "a b " * 900}, 400, "maximum context length"),
    ],
)
def test_errors_have_ollamas_shape(client, arguments, status, message):
    with pytest.raises(ollama.ResponseError, match=message) as caught:
        list(client.generate(**{"model": "tiny", "prompt": "a"} | arguments, stream=True))
    assert caught.value.status_code == status
    assert isinstance(caught.value.error, str)


@pytest.mark.slow
def test_a_real_template_closes_the_turn_of_a_context(smol_server):
    options = GREEDY | {"num_predict": 8}
    reply = ollama.Client(smol_server.url).generate(SMOL, "Hi", system="Be brief.", options=options)
    spelled = smol_server.http.post("/detokenize", json={"tokens": reply.context}).json()["prompt"]
    turns = {"system": "Be brief.", "user": "Hi", "assistant": reply.response}
    assert spelled == "".join(f"<|im_start|>{r}\n{text}<|im_end|>\n" for r, text in turns.items())
