"""llama.cpp's routes, with the bodies that its clients send."""

import json

import numpy as np
import pytest

from tests.api.test_infill import coder_folder
from tests.support.checkpoints import HELLO
from tests.support.puppet import Puppet
from tests.support.servers import bearer, server_in_thread

# As the editor plug-ins llama.vim and llama.vscode send it.
EDITOR = {
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()",
    "input_extra": [{"text": "import os\n", "time": [1, 2], "filename": "a.py"}],
    "prompt": "    if",
    "n_predict": 128,
    "n_indent": 4,
    "stop": [],
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_predict_ms": 500,
}


@pytest.fixture(scope="module")
def served(tiny, family_folder, tmp_path_factory):
    coder = coder_folder(tiny, tmp_path_factory.mktemp("llama") / "coder")
    engine = {"speculative_mode": "disable", "verbose": False, "max_single_sequence_length": 200}
    entries = [
        {"name": "coder", "model": str(coder), "engine": engine, "preload": True},
        {"name": "tiny", "model": str(tiny), "defaults": {"max_tokens": 6, "temperature": 0}},
        {"name": "embedder", "model": str(family_folder("embeddinggemma"))},
        {"name": "reranker", "model": "cross-encoder/ms-marco-MiniLM-L6-v2"},
    ]
    with server_in_thread(entries, api_key="key") as server:
        server.puppet = Puppet(server.engine("coder"))
        server.post = lambda path, model="tiny", **body: server.http.post(
            path, json={"model": model, **body}, headers=bearer("key")
        )
        yield server


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[:6] == "data: "]


def test_a_completion_is_that_of_openais_route_whole_and_streamed(served):
    body = {"prompt": "Hello", "ignore_eos": True, "seed": -1}
    expected = served.post("/v1/completions", logprobs=2, **body).json()
    body |= {"n_predict": -1, "n_probs": 2, "return_tokens": True, "mirostat": 0, "grammar": ""}
    whole = served.post("/completion", **body).json()
    *pieces, last = events_of(served.post("/completion", stream=True, **body))
    (choice,) = expected["choices"]
    assert whole["content"] == "".join(one["content"] for one in pieces) == choice["text"]
    assert whole["tokens"] == [token for one in pieces for token in one["tokens"]]
    scored = whole["completion_probabilities"]
    assert [one["logprob"] for one in scored] == choice["logprobs"]["token_logprobs"]
    assert [one["top_logprobs"][0]["id"] for one in scored] == whole["tokens"]
    for result in (whole, last):
        assert (result["stop"], result["stop_type"]) == (True, "limit")
        assert result["tokens_predicted"] == result["timings"]["predicted_n"] == 6
        assert result["tokens_evaluated"] == expected["usage"]["prompt_tokens"]
    assert not last["content"]
    assert last["timings"]["cache_n"] > 0
    assert served.post("/completion", cache_prompt=False, **body).json()["tokens_cached"] == 0


def test_every_form_of_prompt(served):
    ids = served.post("/tokenize", content="Hello", add_special=True).json()["tokens"]
    prompts = ["Hello", ids, {"prompt_string": "Hello"}, ["Hello", 7], [*ids, 7]]
    results = served.post("/completion", prompt=prompts, ignore_eos=True).json()
    assert [one["index"] for one in results] == list(range(5))
    assert [one["tokens_evaluated"] - len(ids) for one in results] == [0, 0, 0, 1, 1]
    assert {one["tokens_predicted"] for one in results} == {6}
    alone = [served.post("/completion", prompt=one, ignore_eos=True).json() for one in prompts[2:]]
    expected = [alone[index]["content"] for index in (0, 0, 0, 1, 2)]
    assert [one["content"] for one in results] == expected


def test_how_a_completion_ends(served):
    served.puppet.will_write("one two")
    fields = ["content", "stop_type", "stopping_word", "no/such"]
    ended = served.post("/completion", "coder", prompt="a", stop=[" tw"], response_fields=fields)
    assert ended.json() == {"content": "one", "stop_type": "word", "stopping_word": " tw"}
    assert served.post("/completion", "coder", prompt="a").json()["stop_type"] == "eos"
    constrained = served.post("/completion", prompt="a", grammar='root ::= "no"')
    assert constrained.json()["content"] == "no"


@pytest.mark.parametrize("stream", [False, True])
def test_an_editors_infill_ends_with_its_block(served, stream):
    served.puppet.will_write(" a:\n        b\n    c\n  d\n" + "e" * 100)
    response = served.post("/infill", "coder", stream=stream, **EDITOR | {"n_predict": 100})
    results = events_of(response) if stream else [response.json()]
    assert "".join(one["content"] for one in results) == " a:\n        b\n    c\n  "
    assert (results[-1]["stop_type"], results[-1]["truncated"]) == ("limit", False)
    assert response.headers["x-tokenmill-ignored"] == "t_max_predict_ms,samplers.infill"
    assert served.puppet.prompt == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nimport os\n<|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n    if<|fim_suffix|>\nf()<|fim_middle|>"
    )


def test_openais_and_ollamas_routes_take_a_suffix(served):
    served.puppet.will_write("b")
    for path, text in (("/v1/completions", '"text":"b"'), ("/api/generate", '"response":"b"')):
        response = served.post(path, "coder", prompt="a", suffix="c", stream=False)
        assert text in json.dumps(response.json(), separators=(",", ":"))
        assert served.puppet.prompt == "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"
    shown = [served.post("/api/show", name).json()["capabilities"] for name in ("coder", "tiny")]
    assert ["insert" in capabilities for capabilities in shown] == [True, False]


def test_infill_cuts_to_the_window_and_says_so(served):
    body = EDITOR | {"input_prefix": "@" * 500, "n_predict": 0, "samplers": []}
    response = served.post("/infill", "coder", **body)
    assert (response.json()["truncated"], response.json()["tokens_evaluated"]) == (True, 200)
    assert int(response.headers["x-tokenmill-truncated-tokens"]) > 300


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/infill", {"input_prefix": "", "input_suffix": ""}, "input_suffix needs a model"),
        ("/infill", {"input_prefix": ""}, "input_suffix: Field required"),
        ("/completion", {"prompt": []}, "prompt must not be empty"),
        ("/completion", {"prompt": [10**30]}, "prompt"),
        ("/completion", {"prompt": "a", "n_predict": -5}, "n_predict"),
        ("/completion", {"prompt": "a", "mirostat": 2}, "mirostat is not supported"),
        ("/completion", {"prompt": "a", "json_schema": {"type": 5}}, "json_schema"),
        ("/completion", {"prompt": "a", "grammar": "a", "json_schema": {}}, "Give only one"),
        ("/apply-template", {}, "messages: Field required"),
    ],
)
def test_errors_name_the_clients_field(served, path, body, message):
    error = served.post(path, **body).json()["error"]
    assert (error["code"], error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(message)


def test_a_long_prompt_has_llama_cpps_error(served):
    error = served.post("/completion", "coder", prompt=[5] * 300).json()["error"]
    assert error["type"] == "exceed_context_size_error"
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (300, 200)


def test_an_applied_template_continues_as_the_chat_does(served):
    prompt = served.post("/apply-template", messages=HELLO).json()["prompt"]
    tokens = served.post("/tokenize", content=prompt, add_special=True).json()["tokens"]
    of_chat = served.post("/tokenize", messages=HELLO).json()["tokens"]
    assert tokens[-len(of_chat) :] == of_chat
    spelled = [{"role": "user", "content": prompt}]
    assert prompt in served.post("/apply-template", messages=spelled).json()["prompt"]


def test_tokens_and_their_pieces(served):
    info = served.http.get("/tokenizer_info?model=tiny", headers=bearer("key")).json()
    text = f"Ж{info['eos_token']}"
    pieces = served.post("/tokenize", content=text, with_pieces=True).json()["tokens"]
    assert [one["piece"] for one in pieces] == [[0xD0], [0x96], info["eos_token"]]
    plain = served.post("/tokenize", content=text, parse_special=False).json()["tokens"]
    assert pieces[-1]["id"] not in plain
    assert served.post("/detokenize", tokens=plain).json()["content"] == text


def test_props(served):
    props = served.http.get("/props?model=coder", headers=bearer("key")).json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (200, 4)
    assert "messages" in props["chat_template"]
    assert served.entries["coder"].model not in json.dumps(props)


@pytest.mark.slow
def test_rerank_has_two_forms(served):
    query, texts = "What is a panda?", ["Paris is a city.", "A panda is a bear."]
    ranked = served.post("/rerank", "reranker", query=query, documents=texts).json()["results"]
    listed = served.post("/reranking", "reranker", query=query, texts=texts, return_text=True)
    assert [one["index"] for one in ranked] == [1, 0]
    assert listed.json()[0] == {"index": 1, "score": ranked[0]["relevance_score"], "text": texts[1]}


def test_every_route_needs_the_key(served):
    for path in ("/completion", "/infill", "/apply-template", "/rerank"):
        assert served.http.post(path, json={}).status_code == 401
    for path in ("/props", "/tokenizer_info"):
        assert served.http.get(path).status_code == 401


def test_embeddings_in_both_forms(served):
    def vectors(path="/embedding", **body):
        results = served.post(path, "embedder", **body).json()
        assert [one["index"] for one in results] == list(range(len(results)))
        return np.array([row for one in results for row in one["embedding"]])

    texts = ["a cat", "a dog"]
    openai = served.post("/embeddings", "embedder", input=texts).json()["data"]
    unit = np.array([one["embedding"] for one in openai])
    for same in (
        vectors(content=texts),
        vectors(input=texts),
        vectors("/embeddings", content=texts),
    ):
        np.testing.assert_allclose(same, unit, atol=1e-6)
    (raw,), (peaked,), (taxicab,) = (vectors(content="a cat", embd_normalize=p) for p in (-1, 0, 1))
    assert np.linalg.norm(raw) != pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(peaked, 32760 * raw / abs(raw).max(), rtol=1e-5)
    np.testing.assert_allclose(taxicab, raw / abs(raw).sum(), rtol=1e-5)
    for body in ({}, {"content": "word " * 3000}):
        error = served.post("/embedding", "embedder", **body).json()["error"]
        assert error["code"] == 400
        assert "content" in error["message"]
