"""Long inputs are cut where their API says so, and the client and the log are told."""

import logging

import pytest

from tests.support.batches import download, ended, openai_line, start_job
from tests.support.faults import wait_until
from tokenmill.catalog.reading import entry_of

LONG = "a " * 600
CUT_TOKENS, CUT_MESSAGES = "x-tokenmill-truncated-tokens", "x-tokenmill-truncated-messages"


def post(theatre, path, model, **body):
    return theatre.http.post(path, json={"model": model, **body})


def test_ollama_embeds_the_start_of_a_long_text(theatre, caplog):
    def embed(text, **fields):
        return post(theatre, "/api/embed", "embedder", input=["b", text], **fields)

    with caplog.at_level(logging.INFO, "tokenmill"):
        cut = embed(LONG)
        wait_until(lambda: f"truncated_tokens={600 - 254}" in caplog.text)
    whole = embed("a " * 254)
    assert cut.json()["embeddings"] == whole.json()["embeddings"]
    assert (cut.headers[CUT_TOKENS], whole.headers.get(CUT_TOKENS)) == (str(600 - 254), None)
    assert "set truncate to true" in embed(LONG, truncate=False).json()["error"]
    assert embed(LONG, options={"num_ctx": 10}).json()["prompt_eval_count"] == 3 + 10
    wide = embed("a", dimensions=1000)
    assert len(wide.json()["embeddings"][0]) == 384
    assert wide.headers["x-tokenmill-ignored"] == "dimensions"


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_cohere_ranks_the_start_of_a_long_document(theatre, path):
    def rerank(**fields):
        return post(theatre, path, "reranker", query="b", documents=[LONG], **fields)

    assert rerank().headers[CUT_TOKENS] == str(600 + 4 - 512)
    assert rerank(max_tokens_per_doc=10).headers[CUT_TOKENS] == "590"
    assert rerank(truncate=False).status_code == 400


def test_a_batch_row_is_cut_only_on_request_and_its_ignored_fields_are_logged(theatre, caplog):
    body = {"model": "reranker", "query": "b", "documents": [LONG]}
    rows = [
        openai_line("plain", "/v1/rerank", **body),
        openai_line("cut", "/v1/rerank", **body, truncate=True, top_m=1),
        openai_line("again", "/v1/rerank", **body, truncate=True, top_m=1),
    ]
    with caplog.at_level(logging.INFO, "tokenmill"):
        job = ended(theatre.client, start_job(theatre.client, rows, "/v1/rerank").id)
    (failure,) = download(theatre.client, job.error_file_id)
    assert failure["custom_id"] == "plain"
    assert "set truncate to true" in failure["error"]["message"]
    assert job.request_counts.completed == 2
    assert caplog.text.count("ignores the fields ['top_m']") == 1


def test_openais_embeddings_are_cut_only_on_request_or_by_the_models_defaults(theatre, monkeypatch):
    def embed(**fields):
        return post(theatre, "/v1/embeddings", "embedder", input=LONG, **fields)

    assert embed().status_code == 400
    assert embed(truncate_prompt_tokens=9).json()["usage"]["prompt_tokens"] == 9
    assert embed(truncate_prompt_tokens=-1).json()["usage"]["prompt_tokens"] == 256
    for count in (0, 1, True):
        assert "truncate_prompt_tokens" in embed(truncate_prompt_tokens=count).text
    defaults = entry_of({"model": "a/b", "defaults": {"truncate": True}}).defaults
    monkeypatch.setitem(theatre.entries["embedder"].defaults, "truncate", defaults["truncate"])
    assert embed().headers[CUT_TOKENS] == str(600 - 254)
    assert embed(truncate=False).status_code == 400


def chat(theatre, messages, window, **fields):
    theatre.will_write("Yes.")
    return post(
        theatre, "/api/chat", "puppet", messages=messages, options={"num_ctx": window}, **fields
    )


def test_ollamas_chat_loses_its_oldest_exchanges(theatre):
    system = {"role": "system", "content": "Be brief."}
    turns = [
        {"role": "assistant" if number % 2 else "user", "content": f"Turn {number}."}
        for number in range(21)
    ]
    whole = chat(theatre, [system, *turns[-5:]], 0, stream=False)
    expected, length = theatre.puppet.prompt, whole.json()["prompt_eval_count"]
    assert CUT_MESSAGES not in whole.headers
    window = length * 4 // 3 + 2  # A quarter is left for the reply.
    for fields in ({}, {"truncate": True, "stream": False}):
        response = chat(theatre, [system, *turns], window, **fields)
        assert (response.headers[CUT_MESSAGES], theatre.puppet.prompt) == ("16", expected)
    assert chat(theatre, turns, window, truncate=False).status_code == 400
    assert chat(theatre, [*turns, {"role": "user", "content": LONG}], window).status_code == 400


def test_an_agent_keeps_its_task_and_each_result_its_call(theatre):
    messages = [{"role": "user", "content": "The task."}]
    for number in range(12):
        call = {"function": {"name": f"step_{number}_", "arguments": {}}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "content": f"result_{number}_"})
    dropped = int(chat(theatre, messages, 400).headers[CUT_MESSAGES])
    prompt = theatre.puppet.prompt
    assert "The task." in prompt
    for kind in ("step", "result"):
        kept = [number for number in range(12) if f"{kind}_{number}_" in prompt]
        assert kept == list(range(dropped // 2, 12)) != []


def test_a_context_loses_its_oldest_tokens_but_the_first(theatre):
    def generate(**fields):
        body = {"prompt": "a", "context": context, "stream": False, "options": {"num_ctx": 80}}
        return post(theatre, "/api/generate", "tiny", **body, **fields)

    context = list(range(10, 200))
    response = generate()
    kept = len(context) - int(response.headers[CUT_TOKENS])
    assert response.json()["context"][:kept] == context[:4] + context[4 - kept :]
    assert response.json()["prompt_eval_count"] == 80 - 8  # The model's defaults give 8 tokens.
    assert generate(truncate=False).status_code == 400
