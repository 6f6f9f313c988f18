"""What the calls that embed, rerank and classify return."""

from typing import Literal

from tokenmill.api.results import Omittable, Result


class InputUsage(Result):
    prompt_tokens: int
    total_tokens: int


class PooledResult(Result):
    id: str
    model: str
    usage: InputUsage


class Embedding(Result):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class Embeddings(PooledResult):
    object: Literal["list"] = "list"
    data: list[Embedding]


class DocumentText(Result):
    text: str


class RankedDocument(Result):
    index: int
    relevance_score: float
    document: Omittable[DocumentText] = None


class Ranking(PooledResult):
    results: list[RankedDocument]
    """The best first."""


class Classification(Result):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(PooledResult):
    object: Literal["list"] = "list"
    labels: list[str]
    """In the order of `probs`."""
    data: list[Classification]
