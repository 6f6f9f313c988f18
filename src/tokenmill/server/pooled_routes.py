"""Embeddings, reranking and classification."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.pooled_options import ClassifyRequest, EmbeddingRequest, RerankRequest
from tokenmill.api.pooled_results import Classifications, Embeddings, Ranking
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import json_response, read_object, report_ignored, split_known
from tokenmill.server.dialect import refuse_unsupported, rename
from tokenmill.server.models.jobs import Operation
from tokenmill.server.openapi import described
from tokenmill.server.request_log import note
from tokenmill.server.service import service_of

router = APIRouter()

# Fields of other servers that would change the result, with the values that switch them off.
_UNSUPPORTED: dict[str, object] = {
    "add_special_tokens": True,
    "late_chunking": False,
    "max_chunks_per_doc": None,
    "rank_fields": ["text"],
    "truncate_prompt_tokens": None,
    "truncation_direction": "Right",
}


@router.post("/v1/embeddings", **described(EmbeddingRequest, Embeddings))
async def create_embeddings(request: Request) -> Response:
    """A vector for each text."""
    return await _answer(request, EmbeddingRequest, "embed")


@router.post("/v2/rerank", include_in_schema=False)  # Cohere's newer clients call this.
@router.post("/v1/rerank", **described(RerankRequest, Ranking))
async def rerank(request: Request) -> Response:
    """Order documents by how well they answer a query."""
    return await _answer(request, RerankRequest, "rerank")


@router.post("/classify", **described(ClassifyRequest, Classifications))
async def classify(request: Request) -> Response:
    """The likeliest class of each text, or pair of texts."""
    return await _answer(request, ClassifyRequest, "classify")


async def _answer(request: Request, kind: type, operation: Operation) -> Response:
    body = await read_object(request)
    model = service_of(request).model(body.get("model"))
    refuse_unsupported(body, _UNSUPPORTED)
    rename(body, {"truncation": "truncate"})
    arguments, ignored = split_known(body, kind.__annotations__)
    for name in ("input", "query", "documents"):
        if name in kind.__annotations__ and name not in arguments:
            raise BadRequestError(f"{name}: Field required.", name)
    result = await model.call(operation, arguments)
    note(request, id=result.id)
    return json_response(result, report_ignored(request, ignored))
