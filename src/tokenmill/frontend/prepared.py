"""The front end's entry: from a request to the engine's, and from its updates to events."""

from collections.abc import Iterable
from itertools import chain
from typing import Protocol

from tokenmill.contracts.errors import ContextLengthError
from tokenmill.contracts.request import EncodeRequest, EngineRequest, Update
from tokenmill.frontend.events import Event, Reasoning, Start, Text
from tokenmill.frontend.generation import Generation
from tokenmill.frontend.history import GenerationWithHistory
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.pooling import Classification, Embedding, Reranking, TokenEncoding
from tokenmill.frontend.question import Question
from tokenmill.frontend.request import (
    ClassifyRequest,
    EmbedRequest,
    PoolingRequest,
    Request,
    RerankRequest,
    TokensRequest,
)


class PreparedRequest(Protocol):
    """A request that has been checked against its model and tokenized."""

    model: LoadedModel
    engine_request: EngineRequest | EncodeRequest
    prompt_tokens: int

    def events(self, update: Update) -> list[list[Event]]:
        """The groups of events for the engine's next update. Raises the update's error."""


def prepare(model: LoadedModel, request: Request | PoolingRequest) -> PreparedRequest:
    """Raises whatever is wrong with the request. It may take seconds, and any thread may call."""
    try:
        return _prepare(model, request)
    except ContextLengthError as error:
        if error.context_window < model.context_window:
            error.explain(("context_window",), f" sets that limit, up to {model.context_window}.")
        elif model.window_note:
            error.explain(model.window_note)
        raise


def _prepare(model: LoadedModel, request: Request | PoolingRequest) -> PreparedRequest:
    match request:
        case Request() if model.plan.task == "answer":
            return Question(model, request)
        case Request() if request.drops_history or request.context is not None:
            return GenerationWithHistory(model.named(request.model), request)
        case Request():
            return Generation(model.named(request.model), request)
        case EmbedRequest():
            return Embedding(model, request)
        case RerankRequest():
            return Reranking(model, request)
        case ClassifyRequest():
            return Classification(model, request)
        case TokensRequest():
            return TokenEncoding(model, request)


def start_of(prepared: PreparedRequest) -> Start:
    if isinstance(prepared, Generation):
        cut = prepared.truncated_tokens, prepared.truncated_messages
        return Start(prepared.prompt_tokens, prepared.ignored, *cut)
    if isinstance(prepared, Embedding | Reranking | Classification | TokenEncoding):
        return Start(prepared.prompt_tokens, truncated_tokens=prepared.truncated_tokens)
    return Start(prepared.prompt_tokens)


def all_events(prepared: PreparedRequest, updates: Iterable[Update]) -> list[Event]:
    """One group for a whole reply: the events of its stream, with each run of text as one."""
    joined: list[Event] = []
    for update in updates:
        for event in chain.from_iterable(prepared.events(update)):
            if not (joined and _extend(joined[-1], event)):
                joined.append(event)
    return joined


def _extend(last: Event, event: Event) -> bool:
    """Add `event` to `last` if both are the same kind of text of one choice."""
    if not isinstance(last, Text | Reasoning) or not isinstance(event, Text | Reasoning):
        return False
    if continues := type(last) is type(event) and last.choice == event.choice:
        last.text += event.text
    return continues
