"""The blocking engine. Any number of threads may call it at once."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Generic, Literal, cast, overload

from typing_extensions import Self, Unpack

from tokenmill.api.base_engine import BaseEngine
from tokenmill.api.batch import BatchResults, MakeCall, prepare_batch
from tokenmill.api.call import Call, Chunk, Whole
from tokenmill.api.chat_call import ChatCall
from tokenmill.api.completion_call import CompletionCall
from tokenmill.api.metrics import EngineMetrics, read_metrics
from tokenmill.api.model_slot import ModelSlot
from tokenmill.api.options import ChatOptions, CompletionOptions, Messages, Prompt, with_extra_body
from tokenmill.api.pooled_calls import ClassifyCall, EmbeddingCall, RerankCall
from tokenmill.api.pooled_options import (
    ClassifyInput,
    ClassifyOptions,
    Document,
    EmbeddingInput,
    EmbeddingOptions,
    RerankOptions,
)
from tokenmill.api.pooled_results import Classifications, Embeddings, Ranking
from tokenmill.api.results import ChatCompletion, ChatCompletionChunk, Completion
from tokenmill.api.subscription import Subscription
from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.progress import progress_bar
from tokenmill.contracts.request import Update


class _Updates(Iterator[Update]):
    def __init__(self, slot: ModelSlot, calls: list[Call[Any, Any]]) -> None:
        self._inbox: SimpleQueue[list[Update]] = SimpleQueue()
        self._unread: deque[Update] = deque()
        self.subscription = Subscription(slot, calls, self._inbox.put)

    def __next__(self) -> Update:
        if not self.subscription.is_open:
            raise StopIteration
        if not self._unread:
            self._unread.extend(self._inbox.get())
        update = self._unread.popleft()
        self.subscription.note(update)
        return update


class Stream(Iterator[Chunk], Generic[Chunk]):
    """A reply's chunks. Closing the stream, or dropping it, aborts the request."""

    def __init__(self, call: Call[Any, Chunk], updates: _Updates) -> None:
        self._call = call
        self._updates = updates
        self._unread: deque[Chunk] = deque()
        self.prompt_tokens = call.prompt_tokens

    def __next__(self) -> Chunk:
        while not self._unread:
            self._unread.extend(self._call.chunks(next(self._updates)))
        return self._unread.popleft()

    def close(self) -> None:
        self._updates.subscription.close()
        self._unread.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _create(
    slot: ModelSlot, make_call: MakeCall[Whole, Chunk], arguments: Mapping[str, Any]
) -> Whole | Stream[Chunk]:
    with slot.arrival(with_extra_body(arguments).get("request_id")) as arrival:
        call = make_call(slot.get(), arguments)
        updates = _Updates(slot, [call])
    if arrival.is_aborted:
        slot.abort(call.request.id)
    if call.streams:
        return Stream(call, updates)
    try:
        return call.whole(updates)
    finally:
        updates.subscription.close()


def _batch(
    slot: ModelSlot,
    make_call: MakeCall[Whole, Any],
    field: str,
    inputs: Iterable[object],
    options: Mapping[str, Any],
    progress: bool,
) -> list[Whole | GenerationError]:
    calls = prepare_batch(make_call, slot.get(), field, inputs, options)
    updates = _Updates(slot, calls)
    results = BatchResults(calls)
    try:
        with progress_bar("Generating", len(calls), "prompt", shown=progress) as bar:
            for update in updates:
                results.add(update)
                bar.update(update.is_last)
    finally:
        updates.subscription.close()
    return results.in_order()


@dataclass(frozen=True)
class ChatCompletions:
    _slot: ModelSlot

    @overload
    def create(
        self, *, messages: Messages, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Stream[ChatCompletionChunk]: ...

    @overload
    def create(
        self, *, messages: Messages, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> ChatCompletion: ...

    def create(self, **arguments: Any) -> ChatCompletion | Stream[ChatCompletionChunk]:
        """Answer a conversation."""
        return _create(self._slot, ChatCall, arguments)

    def batch(
        self,
        conversations: Iterable[Messages],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[ChatCompletion | GenerationError]:
        """Answer many conversations, in order. One that fails has its error in its place."""
        return _batch(self._slot, ChatCall, "messages", conversations, options, progress)


@dataclass(frozen=True)
class Completions:
    _slot: ModelSlot

    @overload
    def create(
        self, *, prompt: Prompt, stream: Literal[True], **options: Unpack[CompletionOptions]
    ) -> Stream[Completion]: ...

    @overload
    def create(
        self,
        *,
        prompt: Prompt,
        stream: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> Completion: ...

    def create(self, **arguments: Any) -> Completion | Stream[Completion]:
        """Continue a text or a list of token ids, or each of several."""
        return _create(self._slot, CompletionCall, arguments)

    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: bool = True,
        **options: Unpack[CompletionOptions],
    ) -> list[Completion | GenerationError]:
        """Continue many prompts, in order. One that fails has its error in its place."""
        return _batch(self._slot, CompletionCall, "prompt", prompts, options, progress)


@dataclass(frozen=True)
class Embedder:
    _slot: ModelSlot

    def create(self, *, input: EmbeddingInput, **options: Unpack[EmbeddingOptions]) -> Embeddings:
        """A vector for a text, or for each of several."""
        return cast(Embeddings, _create(self._slot, EmbeddingCall, {"input": input, **options}))


@dataclass(frozen=True)
class Chat:
    completions: ChatCompletions


class Engine(BaseEngine):
    """A loaded model behind OpenAI-shaped calls."""

    @property
    def chat(self) -> Chat:
        return Chat(ChatCompletions(self._slot))

    @property
    def completions(self) -> Completions:
        return Completions(self._slot)

    @property
    def embeddings(self) -> Embedder:
        return Embedder(self._slot)

    def rerank(
        self, query: str, documents: Sequence[str | Document], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Order documents by how well they answer a query."""
        arguments = {"query": query, "documents": documents, **options}
        return cast(Ranking, _create(self._slot, RerankCall, arguments))

    def classify(self, input: ClassifyInput, **options: Unpack[ClassifyOptions]) -> Classifications:
        """The likeliest class of a text, or of each of several texts or pairs."""
        return cast(Classifications, _create(self._slot, ClassifyCall, {"input": input, **options}))

    def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". An unknown or finished id does nothing."""
        self._slot.abort(request_id)

    def metrics(self) -> EngineMetrics:
        return read_metrics(self._slot.get().loop.core)


MLCEngine = Engine
