"""One call: its engine request, and the way from updates to results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from tokenmill.api import limits
from tokenmill.api.loading import LoadedModel
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.request import EncodeRequest, Request, Update

Whole = TypeVar("Whole")
Chunk = TypeVar("Chunk")


class Call(ABC, Generic[Whole, Chunk]):
    """Creating one checks the options and tokenizes, so whatever is wrong is raised at once."""

    request: Request | EncodeRequest

    def __init__(self, model: LoadedModel, streams: bool) -> None:
        self.model = model
        self.streams = streams

    @property
    def prompt_tokens(self) -> int:
        if isinstance(self.request, EncodeRequest):
            return sum(len(passage.tokens) for passage in self.request.passages)
        return sum(prompt.given_length for prompt in self.request.prompts)

    def chunks(self, update: Update) -> list[Chunk]:
        """For a call that streams."""
        return []

    @abstractmethod
    def whole(self, updates: Iterable[Update]) -> Whole: ...


def check_text_size(characters: int, param: str) -> None:
    if characters > limits.MAX_PROMPT_CHARACTERS:
        raise BadRequestError(
            f"{param} has {characters} characters; the limit is {limits.MAX_PROMPT_CHARACTERS}.",
            param,
        )
