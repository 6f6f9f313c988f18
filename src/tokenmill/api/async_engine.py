"""The engine for asyncio. Tokenizing and generating both stay off the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, cast, overload

from typing_extensions import Self, Unpack

from tokenmill.api.async_updates import AsyncUpdates
from tokenmill.api.base_engine import BaseEngine
from tokenmill.api.batch import BatchResults, MakeCall, prepare_batch
from tokenmill.api.call import Call, Chunk, Whole
from tokenmill.api.chat_call import ChatCall
from tokenmill.api.completion_call import CompletionCall
from tokenmill.api.metrics import EngineMetrics, read_metrics
from tokenmill.api.model_slot import ModelSlot, Prefiller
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
from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.progress import progress_bar


class AsyncStream(AsyncIterator[Chunk], Generic[Chunk]):
    """A reply's chunks. Closing the stream, or dropping it, aborts the request."""

    def __init__(self, call: Call[Any, Chunk], updates: AsyncUpdates) -> None:
        self._call = call
        self._updates = updates
        self._unread: deque[Chunk] = deque()
        self.prompt_tokens = call.prompt_tokens

    async def __anext__(self) -> Chunk:
        while not self._unread:
            self._unread.extend(self._call.chunks(await anext(self._updates)))
        return self._unread.popleft()

    async def aclose(self) -> None:
        self._updates.subscription.close()
        self._unread.clear()

    close = aclose  # The openai package's name for it.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


async def create_reply(
    slot: ModelSlot,
    make_call: MakeCall[Whole, Chunk],
    arguments: Mapping[str, Any],
    prefiller: Prefiller | None = None,
) -> Whole | AsyncStream[Chunk]:
    with slot.arrival(with_extra_body(arguments).get("request_id")) as arrival:
        call = await asyncio.to_thread(make_call, slot.get(), arguments)
        async with (prefiller or slot.prefiller)(call, arrival):
            updates = AsyncUpdates(slot, [call])
    if arrival.is_aborted:
        slot.abort(call.request.id)
    if call.streams:
        return AsyncStream(call, updates)
    try:
        received = [update async for update in updates]
    finally:
        updates.subscription.close()
    return await asyncio.to_thread(call.whole, received)


async def _batch(
    slot: ModelSlot,
    make_call: MakeCall[Whole, Any],
    field: str,
    inputs: Iterable[object],
    options: Mapping[str, Any],
    progress: bool,
) -> list[Whole | GenerationError]:
    calls = await asyncio.to_thread(prepare_batch, make_call, slot.get(), field, inputs, options)
    updates = AsyncUpdates(slot, calls)
    results = BatchResults(calls)
    try:
        with progress_bar("Generating", len(calls), "prompt", shown=progress) as bar:
            async for update in updates:
                results.add(update)
                bar.update(update.is_last)
    finally:
        updates.subscription.close()
    return results.in_order()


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
        return await create_reply(self._slot, ChatCall, arguments)

    async def batch(
        self,
        conversations: Iterable[Messages],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[ChatCompletion | GenerationError]:
        """Answer many conversations, in order. One that fails has its error in its place."""
        return await _batch(self._slot, ChatCall, "messages", conversations, options, progress)


@dataclass(frozen=True)
class AsyncCompletions:
    _slot: ModelSlot

    @overload
    async def create(
        self, *, prompt: Prompt, stream: Literal[True], **options: Unpack[CompletionOptions]
    ) -> AsyncStream[Completion]: ...

    @overload
    async def create(
        self,
        *,
        prompt: Prompt,
        stream: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> Completion: ...

    async def create(self, **arguments: Any) -> Completion | AsyncStream[Completion]:
        """Continue a text or a list of token ids, or each of several."""
        return await create_reply(self._slot, CompletionCall, arguments)

    async def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: bool = True,
        **options: Unpack[CompletionOptions],
    ) -> list[Completion | GenerationError]:
        """Continue many prompts, in order. One that fails has its error in its place."""
        return await _batch(self._slot, CompletionCall, "prompt", prompts, options, progress)


@dataclass(frozen=True)
class AsyncEmbedder:
    _slot: ModelSlot

    async def create(
        self, *, input: EmbeddingInput, **options: Unpack[EmbeddingOptions]
    ) -> Embeddings:
        """A vector for a text, or for each of several."""
        return cast(
            Embeddings, await create_reply(self._slot, EmbeddingCall, {"input": input, **options})
        )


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

    async def rerank(
        self, query: str, documents: Sequence[str | Document], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Order documents by how well they answer a query."""
        arguments = {"query": query, "documents": documents, **options}
        return cast(Ranking, await create_reply(self._slot, RerankCall, arguments))

    async def classify(
        self, input: ClassifyInput, **options: Unpack[ClassifyOptions]
    ) -> Classifications:
        """The likeliest class of a text, or of each of several texts or pairs."""
        return cast(
            Classifications,
            await create_reply(self._slot, ClassifyCall, {"input": input, **options}),
        )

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
