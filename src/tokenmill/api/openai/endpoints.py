"""Each of OpenAI's endpoints as its body, the translation in and the translation out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from tokenmill.api.openai import from_events, schema, to_request
from tokenmill.api.openai.from_events import Chunk, Whole, Writer
from tokenmill.frontend.request import PoolingRequest, Request


@dataclass(frozen=True)
class Endpoint(Generic[Whole, Chunk]):
    body: type[Any]
    to_request: Callable[[Any], Request | PoolingRequest]
    writer: type[Writer[Whole, Chunk]]


CHAT = Endpoint(schema.ChatBody, to_request.chat_request, from_events.ChatWriter)
COMPLETIONS = Endpoint(
    schema.CompletionBody, to_request.completion_request, from_events.CompletionWriter
)
EMBEDDINGS = Endpoint(schema.EmbeddingBody, to_request.embed_request, from_events.EmbeddingWriter)
RERANK = Endpoint(schema.RerankBody, to_request.rerank_request, from_events.RankingWriter)
CLASSIFY = Endpoint(
    schema.ClassifyBody, to_request.classify_request, from_events.ClassificationWriter
)
ENCODE = Endpoint(schema.EncodeBody, to_request.tokens_request, from_events.TokensWriter)
