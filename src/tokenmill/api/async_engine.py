"""The engine for asyncio. Tokenizing and generating both stay off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, Literal, cast, overload

from typing_extensions import Self, Unpack

from tokenmill.api.async_subscription import AsyncUpdates, submit_async
from tokenmill.api.base_engine import BaseEngine
from tokenmill.api.calls import ApiBatch, ApiCall, request_id_in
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
from tokenmill.contracts.errors import GenerationError
from tokenmill.system.progress import progress_bar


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


async def _run_batch(
    slot: ModelSlot, batch: ApiBatch[Whole], progress: bool
) -> list[Whole | GenerationError]:
    with (
        closing(AsyncUpdates(slot, batch.requests, streams=False)) as updates,
        progress_bar("Generating", len(batch.requests), "prompt", shown=progress) as bar,
    ):
        async for update in updates:
            batch.add(update)
            bar.update(update.is_last)
    return batch.results()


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
        conversations: Iterable[Messages],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[ChatCompletion | GenerationError]:
        """Answer many conversations, in order. One that fails has its error in its place."""
        batch = await asyncio.to_thread(
            ApiBatch, self._slot.get(), CHAT, "messages", conversations, options
        )
        return await _run_batch(self._slot, batch, progress)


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
        prompts: Iterable[PromptParam],
        *,
        progress: bool = True,
        **options: Unpack[CompletionOptions],
    ) -> list[Completion | GenerationError]:
        """Continue many prompts, in order. One that fails has its error in its place."""
        batch = await asyncio.to_thread(
            ApiBatch, self._slot.get(), COMPLETIONS, "prompt", prompts, options
        )
        return await _run_batch(self._slot, batch, progress)


@dataclass(frozen=True)
class AsyncEmbedder:
    _slot: ModelSlot

    async def create(
        self, *, input: EmbeddingInput, **options: Unpack[EmbeddingOptions]
    ) -> Embeddings:
        """A vector for a text, or for each of several."""
        return cast(Embeddings, await _create(self._slot, EMBEDDINGS, {"input": input, **options}))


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
