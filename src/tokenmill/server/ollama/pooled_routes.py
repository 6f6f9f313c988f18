"""Ollama's two routes for embeddings, and wde's for a reranker."""

import numpy as np
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.server.bodies import Json, json_response, read_object, report_ignored
from tokenmill.server.ollama.generation_routes import Asked
from tokenmill.server.ollama.options import EmbedRequest, OldEmbedRequest, PairRequest
from tokenmill.server.ollama.replies import nanoseconds
from tokenmill.server.openapi import described
from tokenmill.server.request_log import note

router = APIRouter(prefix="/api")


@router.post("/embed", **described(EmbedRequest, Json))
async def ollama_embed(request: Request) -> Response:
    """A vector of length 1 for each text."""
    asked = Asked(request, EmbedRequest, await read_object(request))
    fields = asked.fields
    if not fields.get("input"):
        await asked.model.call("load")
        return _answer(request, asked, embeddings=[])
    arguments = {name: fields.get(name) or None for name in ("input", "truncate", "dimensions")}
    result = await asked.model.call("embed", arguments)
    note(request, id=result.id)
    rows = np.array([item.embedding for item in result.data])
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return _answer(
        request,
        asked,
        embeddings=rows.tolist(),
        total_duration=nanoseconds(asked.seconds),
        prompt_eval_count=result.usage.prompt_tokens,
    )


@router.post("/embeddings", **described(OldEmbedRequest, Json))
async def ollama_embeddings(request: Request) -> Response:
    """The vector of one text, as the model gives it."""
    asked = Asked(request, OldEmbedRequest, await read_object(request))
    if not asked.fields.get("prompt"):
        await asked.model.call("load")
        return _answer(request, asked, embedding=[])
    result = await asked.model.call("embed", {"input": asked.fields["prompt"]})
    return _answer(request, asked, embedding=result.data[0].embedding)


@router.post("/reranker", **described(PairRequest, Json))
async def score_pair(request: Request) -> Response:
    """A reranker's raw score for one passage."""
    asked = Asked(request, PairRequest, await read_object(request))
    pair = {"query": asked.fields["query"], "documents": [asked.fields["passage"]]}
    result = await asked.model.call("rerank", pair | {"raw_scores": True})
    return _answer(request, asked, score=result.results[0].relevance_score)


def _answer(request: Request, asked: Asked, **fields: object) -> Response:
    options = [f"options.{name}" for name in asked.fields.get("options") or ()]
    headers = report_ignored(request, asked.ignored + options)
    return json_response({"model": asked.model.name, **fields}, headers)
