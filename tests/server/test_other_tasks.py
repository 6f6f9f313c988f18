"""The routes of models that do more than continue a text, with their official clients."""

import cohere
import numpy as np
import openai
import pytest

from tests.support.images import about, data_url, noise
from tests.support.servers import running_server

DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "Berlin is in Germany."]


def test_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with running_server(name) as server:
        create = server.client.embeddings.create
        packed = create(model=name, input=DOCUMENTS)  # The client asks for base64.
        plain = create(model=name, input=DOCUMENTS, encoding_format="float")
        np.testing.assert_allclose(
            *([row.embedding for row in reply.data] for reply in (packed, plain)), atol=1e-9
        )
        assert len(create(model=name, input="a", dimensions=8).data[0].embedding) == 8
        with pytest.raises(openai.BadRequestError) as caught:
            create(model=name, input="a " * 300)
        assert caught.value.code == "context_length_exceeded"
        assert (
            create(model=name, input="a " * 300, extra_body={"truncate": True}).usage.prompt_tokens
            == 256
        )
        with pytest.raises(openai.BadRequestError, match="gives embeddings"):
            server.client.completions.create(model=name, prompt="a")
        assert server.metric("tokenmill_finished_requests_total") == 4
        (text,) = server.http.post("/pooling", json={"input": "A cat"}).json()["data"]
        assert text["tokens"][2:] == [
            {"id": 4937, "start": 2, "end": 5},
            {"id": 102, "start": None, "end": None},
        ]
        mean, pooled = np.mean(text["data"], axis=0), create(model=name, input="A cat").data[0]
        np.testing.assert_allclose(mean / np.linalg.norm(mean), pooled.embedding, atol=1e-5)


def test_reranking_and_classifying():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    with running_server(name) as server:
        for kind in (cohere.Client, cohere.ClientV2):
            results = (
                kind("none", base_url=server.url, httpx_client=server.http)
                .rerank(model=name, query=query, documents=DOCUMENTS, top_n=2)
                .results
            )
            assert [result.index for result in results] == [1, 2]
            assert 1 > results[0].relevance_score > 0.9 > results[1].relevance_score > 0
        body = {
            "query": query,
            "documents": [{"text": text} for text in DOCUMENTS],
            "truncation": True,
        }
        best = server.http.post("/v1/rerank", json=body).json()["results"][0]
        assert best["document"] == {"text": DOCUMENTS[1]}
        (scored,) = server.http.post("/classify", json={"input": [[query, DOCUMENTS[1]]]}).json()[
            "data"
        ]
        assert scored["probs"] == [best["relevance_score"]]
        assert (
            server.http.post("/v1/rerank", json=body | {"rank_fields": ["title"]}).status_code
            == 400
        )


def test_a_translation_is_streamed():
    name = "google-t5/t5-small"
    with running_server(name) as server:
        options = {
            "model": name,
            "prompt": "translate English to German: The house is wonderful.",
            "temperature": 0,
        }
        text = "".join(
            chunk.choices[0].text
            for chunk in server.client.completions.create(**options, stream=True)
        )
        logprobs = server.client.completions.create(**options, logprobs=1).choices[0].logprobs
    assert text == "Das Haus ist wunderbar."
    assert logprobs.text_offset == [0, 3, 8, 12, 22, 23]  # The last is the end token's.


def test_images_in_chats_and_responses(family_folder):
    with running_server(family_folder("llava"), "--served-model-name", "m") as server:
        messages = about(noise(0), "this")
        chat = server.client.chat.completions.create(
            model="m", messages=messages, temperature=0, max_tokens=16
        )
        content = [
            {"type": "input_image", "image_url": data_url(noise(0))},
            {"type": "input_text", "text": "this"},
        ]
        response = server.client.responses.create(
            model="m",
            input=[{"role": "user", "content": content}],
            temperature=0,
            max_output_tokens=16,
        )
        assert response.output_text == chat.choices[0].message.content
        assert (
            server.http.post("/tokenize", json={"messages": messages}).json()["count"]
            == chat.usage.prompt_tokens
        )
