"""The engine for asyncio. Tokenizing and generating both stay off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Any, Generic, Literal, cast, overload

from typing_extensions import Self, Unpack

from tokenmill.api.async_audio import AsyncAudio, AsyncTranscriptions
from tokenmill.api.async_subscription import AsyncUpdates, submit_async
from tokenmill.api.base_engine import BaseEngine
from tokenmill.api.batches import (
    Arguments,
    CallsInFlight,
    Failure,
    OrderedResults,
    Row,
    call_of,
    rows_of,
)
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


class AsyncStream(AsyncIterator[Chunk], Generic[Chunk]):
    """A reply's chunks. Closing the stream, or dropping it, aborts the request."""

    def __init__(self, call: ApiCall[Any, Chunk], updates: AsyncUpdates) -> None:
        self._call = call
        self._updates = updates
        self.prompt_tokens = call.prepared.prompt_tokens

    async def __anext__(self) -> Chunk:
        while not self._call.unread:
            self._call.add_chunks(await anext(self._updates))
        return self._call.unread.popleft()

    async def aclose(self) -> None:
        self._updates.close()
        self._call.unread.clear()

    close = aclose  # The openai package's name for it.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


async def _create(
    slot: ModelSlot, endpoint: Endpoint[Whole, Chunk], arguments: Mapping[str, Any]
) -> Whole | AsyncStream[Chunk]:
    with slot.pending(request_id_in(arguments)) as pending:
        call = await asyncio.to_thread(ApiCall, slot.get(), endpoint, arguments)
        updates = await submit_async(slot, call.prepared, pending, call.streams)
    if call.streams:
        return AsyncStream(call, updates)
    with closing(updates):
        return await asyncio.to_thread(call.whole, [update async for update in updates])


async def _as_completed(
    slot: ModelSlot, rows: Iterable[Row[int, Whole]]
) -> AsyncGenerator[tuple[int, Whole | Failure], None]:
    model = slot.get()
    in_flight = CallsInFlight[int, Whole](model)
    calls = ((row.key, call_of(model, row)) for row in rows)
    with closing(AsyncUpdates(slot, [], streams=False)) as updates:
        while prepared := await asyncio.to_thread(next, calls, None):
            index, call = prepared
            if isinstance(call, ApiCall):
                updates.add(call.prepared)
                in_flight.add(index, call)
            else:
                yield index, call
            while in_flight.is_full or updates.has_unread:
                if finished := in_flight.finished_by(await anext(updates)):
                    yield finished
        async for update in updates:
            if finished := in_flight.finished_by(update):
                yield finished


async def _in_order(
    finished: AsyncGenerator[tuple[int, Whole | Failure], None],
    inputs: Iterable[object],
    progress: bool,
) -> list[Whole | Failure]:
    async with aclosing(finished):
        with OrderedResults[Whole](inputs, progress) as results:
            async for index, result in finished:
                results.add(index, result)
    return results.all()


@dataclass(frozen=True)
class AsyncChatCompletions:
    _slot: ModelSlot

    @overload
    async def create(
        self, *, messages: Messages, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> AsyncStream[ChatCompletionChunk]: ...

    @overload
    async def create(
        self, *, messages: Messages, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> ChatCompletion: ...

    async def create(self, **arguments: Any) -> ChatCompletion | AsyncStream[ChatCompletionChunk]:
        """Answer a conversation."""
        return await _create(self._slot, CHAT, arguments)

    async def batch(
        self,
        conversations: Iterable[Messages | Arguments],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[ChatCompletion | Failure]:
        """Answer many conversations, in order. One that fails has its error in its place."""
        return await _in_order(self.as_completed(conversations, **options), conversations, progress)

    def as_completed(
        self, conversations: Iterable[Messages | Arguments], **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[tuple[int, ChatCompletion | Failure], None]:
        """As `batch`, but yields each input's index and result as soon as it finishes."""
        rows = rows_of(CHAT, ChatOptions, "messages", conversations, options)
        return _as_completed(self._slot, rows)


@dataclass(frozen=True)
class AsyncCompletions:
    _slot: ModelSlot

    @overload
    async def create(
        self, *, prompt: PromptParam, stream: Literal[True], **options: Unpack[CompletionOptions]
    ) -> AsyncStream[Completion]: ...

    @overload
    async def create(
        self,
        *,
        prompt: PromptParam,
        stream: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> Completion: ...

    async def create(self, **arguments: Any) -> Completion | AsyncStream[Completion]:
        """Continue a text or a list of token ids, or each of several."""
        return await _create(self._slot, COMPLETIONS, arguments)

    async def batch(
        self,
        prompts: Iterable[PromptParam | Arguments],
        *,
        progress: bool = True,
        **options: Unpack[CompletionOptions],
    ) -> list[Completion | Failure]:
        """Continue many prompts, in order. One that fails has its error in its place."""
        return await _in_order(self.as_completed(prompts, **options), prompts, progress)

    def as_completed(
        self, prompts: Iterable[PromptParam | Arguments], **options: Unpack[CompletionOptions]
    ) -> AsyncGenerator[tuple[int, Completion | Failure], None]:
        """As `batch`, but yields each input's index and result as soon as it finishes."""
        rows = rows_of(COMPLETIONS, CompletionOptions, "prompt", prompts, options)
        return _as_completed(self._slot, rows)


@dataclass(frozen=True)
class AsyncEmbedder:
    _slot: ModelSlot

    async def create(
        self, *, input: EmbeddingInput, **options: Unpack[EmbeddingOptions]
    ) -> Embeddings:
        """A vector for a text, or for each of several."""
        return cast(Embeddings, await _create(self._slot, EMBEDDINGS, {"input": input, **options}))

    async def batch(
        self,
        inputs: Iterable[EmbeddingInput | Arguments],
        *,
        progress: bool = True,
        **options: Unpack[EmbeddingOptions],
    ) -> list[Embeddings | Failure]:
        """Embed many inputs, in order. One that fails has its error in its place."""
        return await _in_order(self.as_completed(inputs, **options), inputs, progress)

    def as_completed(
        self, inputs: Iterable[EmbeddingInput | Arguments], **options: Unpack[EmbeddingOptions]
    ) -> AsyncGenerator[tuple[int, Embeddings | Failure], None]:
        """As `batch`, but yields each input's index and result as soon as it finishes."""
        rows = rows_of(EMBEDDINGS, EmbeddingOptions, "input", inputs, options)
        return _as_completed(self._slot, rows)


@dataclass(frozen=True)
class AsyncChat:
    completions: AsyncChatCompletions


class AsyncEngine(BaseEngine):
    """A loaded model behind OpenAI-shaped coroutines. Loading it blocks."""

    @property
    def chat(self) -> AsyncChat:
        return AsyncChat(AsyncChatCompletions(self._slot))

    @property
    def completions(self) -> AsyncCompletions:
        return AsyncCompletions(self._slot)

    @property
    def embeddings(self) -> AsyncEmbedder:
        return AsyncEmbedder(self._slot)

    @property
    def audio(self) -> AsyncAudio:
        return AsyncAudio(
            AsyncTranscriptions(self._slot, False), AsyncTranscriptions(self._slot, True)
        )

    async def rerank(
        self, query: str, documents: Sequence[str | Document], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Order documents by how well they answer a query."""
        arguments = {"query": query, "documents": documents, **options}
        return cast(Ranking, await _create(self._slot, RERANK, arguments))

    async def classify(
        self, input: ClassifyInput, **options: Unpack[ClassifyOptions]
    ) -> Classifications:
        """The likeliest class of a text, or of each of several texts or pairs."""
        return cast(
            Classifications,
            await _create(self._slot, CLASSIFY, {"input": input, **options}),
        )

    async def encode(self, input: EncodeInput, **options: Unpack[EncodeOptions]) -> EncodedTexts:
        """A vector for each token of the texts, or with a token classifier its label and scores."""
        return cast(EncodedTexts, await _create(self._slot, ENCODE, {"input": input, **options}))

    async def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". An unknown or finished id does nothing."""
        self._slot.abort(request_id)

    async def metrics(self) -> EngineMetrics:
        return read_metrics(self._slot.get().loop.core)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.terminate)


AsyncMLCEngine = AsyncEngine
