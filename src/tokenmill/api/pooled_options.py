"""The arguments of the calls that embed, rerank and classify."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool
from typing_extensions import Required, TypedDict

from tokenmill.api import limits
from tokenmill.api.options import Count, TokenId

_Positive = Annotated[Count, Field(ge=1)]
_Several = Field(min_length=1, max_length=limits.MAX_INPUTS)


class PooledOptions(TypedDict, total=False):
    model: str | None
    truncate: StrictBool | None
    user: str | None


class EmbeddingOptions(PooledOptions, total=False):
    encoding_format: Literal["float", "base64"] | None
    dimensions: _Positive | None
    prompt_name: str | None


EmbeddingInput = (
    str
    | Annotated[list[str], _Several]
    | Annotated[list[list[TokenId]], _Several]
    | Annotated[list[TokenId], Field(min_length=1)]
)


class EmbeddingRequest(EmbeddingOptions, total=False):
    input: Required[EmbeddingInput]


class Document(TypedDict):
    text: str


class RerankOptions(PooledOptions, total=False):
    top_n: _Positive | None
    return_documents: StrictBool | None
    max_tokens_per_doc: _Positive | None
    raw_scores: StrictBool | None


class RerankRequest(RerankOptions, total=False):
    query: Required[str]
    documents: Required[Annotated[list[str | Document], _Several]]


class ClassifyOptions(PooledOptions, total=False):
    raw_scores: StrictBool | None


ClassifyInput = str | Annotated[list[str | tuple[str, str]], _Several]


class ClassifyRequest(ClassifyOptions, total=False):
    input: Required[ClassifyInput]
