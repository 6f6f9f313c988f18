"""The blocking engine. Any number of threads may call it at once."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, Literal, cast, overload

from typing_extensions import Self, Unpack

from tokenmill.api.base_engine import BaseEngine
from tokenmill.api.batches import Arguments, Failure, OrderedResults, as_completed, rows_of
from tokenmill.api.calls import ApiCall, request_id_in
from tokenmill.api.metrics import EngineMetrics, read_metrics
from tokenmill.api.model_slot import ModelSlot
from tokenmill.api.openai.endpoints import (
    CHAT,
    CLASSIFY,
    COMPLETIONS,
    EMBEDDINGS,
    ENCODE,
    RERANK,
    Endpoint,
)
from tokenmill.api.openai.from_events import Chunk, Whole
from tokenmill.api.openai.results import (
    ChatCompletion,
    ChatCompletionChunk,
    Classifications,
    Completion,
    Embeddings,
    EncodedTexts,
    Ranking,
)
from tokenmill.api.openai.schema import (
    ChatOptions,
    ClassifyInput,
    ClassifyOptions,
    CompletionOptions,
    Document,
    EmbeddingInput,
    EmbeddingOptions,
    EncodeInput,
    EncodeOptions,
    Messages,
    PromptParam,
    RerankOptions,
)
from tokenmill.api.subscription import Updates, submit
from tokenmill.api.sync_audio import Audio, Transcriptions


class Stream(Iterator[Chunk], Generic[Chunk]):
    """A reply's chunks. Closing the stream, or dropping it, aborts the request."""

    def __init__(self, call: ApiCall[Any, Chunk], updates: Updates) -> None:
        self._call = call
        self._updates = updates
        self.prompt_tokens = call.prepared.prompt_tokens

    def __next__(self) -> Chunk:
        while not self._call.unread:
            self._call.add_chunks(next(self._updates))
        return self._call.unread.popleft()

    def close(self) -> None:
        self._updates.close()
        self._call.unread.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _create(
    slot: ModelSlot, endpoint: Endpoint[Whole, Chunk], arguments: Mapping[str, Any]
) -> Whole | Stream[Chunk]:
    with slot.pending(request_id_in(arguments)) as pending:
        call = ApiCall(slot.get(), endpoint, arguments)
        updates = submit(slot, call.prepared, pending, call.streams)
    if call.streams:
        return Stream(call, updates)
    with closing(updates):
        return call.whole(updates)


def _in_order(
    finished: Generator[tuple[int, Whole | Failure], None, None],
    inputs: Iterable[object],
    progress: bool,
) -> list[Whole | Failure]:
    with closing(finished), OrderedResults[Whole](inputs, progress) as results:
        for index, result in finished:
            results.add(index, result)
    return results.all()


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
        return _create(self._slot, CHAT, arguments)

    def batch(
        self,
        conversations: Iterable[Messages | Arguments],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[ChatCompletion | Failure]:
        """Answer many conversations, in order. One that fails has its error in its place."""
        return _in_order(self.as_completed(conversations, **options), conversations, progress)

    def as_completed(
        self, conversations: Iterable[Messages | Arguments], **options: Unpack[ChatOptions]
    ) -> Generator[tuple[int, ChatCompletion | Failure], None, None]:
        """As `batch`, but yields each input's index and result as soon as it finishes."""
        rows = rows_of(CHAT, ChatOptions, "messages", conversations, options)
        return as_completed(self._slot, rows)


@dataclass(frozen=True)
class Completions:
    _slot: ModelSlot

    @overload
    def create(
        self, *, prompt: PromptParam, stream: Literal[True], **options: Unpack[CompletionOptions]
    ) -> Stream[Completion]: ...

    @overload
    def create(
        self,
        *,
        prompt: PromptParam,
        stream: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> Completion: ...

    def create(self, **arguments: Any) -> Completion | Stream[Completion]:
        """Continue a text or a list of token ids, or each of several."""
        return _create(self._slot, COMPLETIONS, arguments)

    def batch(
        self,
        prompts: Iterable[PromptParam | Arguments],
        *,
        progress: bool = True,
        **options: Unpack[CompletionOptions],
    ) -> list[Completion | Failure]:
        """Continue many prompts, in order. One that fails has its error in its place."""
        return _in_order(self.as_completed(prompts, **options), prompts, progress)

    def as_completed(
        self, prompts: Iterable[PromptParam | Arguments], **options: Unpack[CompletionOptions]
    ) -> Generator[tuple[int, Completion | Failure], None, None]:
        """As `batch`, but yields each input's index and result as soon as it finishes."""
        rows = rows_of(COMPLETIONS, CompletionOptions, "prompt", prompts, options)
        return as_completed(self._slot, rows)


@dataclass(frozen=True)
class Embedder:
    _slot: ModelSlot

    def create(self, *, input: EmbeddingInput, **options: Unpack[EmbeddingOptions]) -> Embeddings:
        """A vector for a text, or for each of several."""
        return cast(Embeddings, _create(self._slot, EMBEDDINGS, {"input": input, **options}))

    def batch(
        self,
        inputs: Iterable[EmbeddingInput | Arguments],
        *,
        progress: bool = True,
        **options: Unpack[EmbeddingOptions],
    ) -> list[Embeddings | Failure]:
        """Embed many inputs, in order. One that fails has its error in its place."""
        return _in_order(self.as_completed(inputs, **options), inputs, progress)

    def as_completed(
        self, inputs: Iterable[EmbeddingInput | Arguments], **options: Unpack[EmbeddingOptions]
    ) -> Generator[tuple[int, Embeddings | Failure], None, None]:
        """As `batch`, but yields each input's index and result as soon as it finishes."""
        rows = rows_of(EMBEDDINGS, EmbeddingOptions, "input", inputs, options)
        return as_completed(self._slot, rows)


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

    @property
    def audio(self) -> Audio:
        return Audio(Transcriptions(self._slot, False), Transcriptions(self._slot, True))

    def rerank(
        self, query: str, documents: Sequence[str | Document], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Order documents by how well they answer a query."""
        arguments = {"query": query, "documents": documents, **options}
        return cast(Ranking, _create(self._slot, RERANK, arguments))

    def classify(self, input: ClassifyInput, **options: Unpack[ClassifyOptions]) -> Classifications:
        """The likeliest class of a text, or of each of several texts or pairs."""
        return cast(Classifications, _create(self._slot, CLASSIFY, {"input": input, **options}))

    def encode(self, input: EncodeInput, **options: Unpack[EncodeOptions]) -> EncodedTexts:
        """A vector for each token of the texts, or with a token classifier its label and scores."""
        return cast(EncodedTexts, _create(self._slot, ENCODE, {"input": input, **options}))

    def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". An unknown or finished id does nothing."""
        self._slot.abort(request_id)

    def metrics(self) -> EngineMetrics:
        return read_metrics(self._slot.get().loop.core)


MLCEngine = Engine
