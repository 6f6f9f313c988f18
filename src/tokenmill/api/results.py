"""What the generation calls return, in the shapes of OpenAI's API."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from tokenmill.contracts.request import FinishReason


class _Result(BaseModel):
    # Building every validator at import would delay each launch.
    model_config = ConfigDict(defer_build=True)


class PromptTokensDetails(_Result):
    cached_tokens: int


class Usage(_Result):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    extra: dict[str, int | float] | None = None
    """Timings, under MLC LLM's names."""


class TopLogprob(_Result):
    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(_Result):
    content: list[ChatTokenLogprob]


class ChatMessage(_Result):
    role: Literal["assistant"] = "assistant"
    content: str


class _Choice(_Result):
    index: int
    finish_reason: FinishReason | None = None
    prompt_logprobs: list[ChatTokenLogprob | None] | None = None
    """One for each prompt token. Nothing predicts the first, so it has None."""


class ChatChoice(_Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None = None


class ChatChunkChoice(_Choice):
    delta: ChatMessage
    logprobs: ChatLogprobs | None = None


class CompletionLogprobs(_Result):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None = None


class _Response(_Result):
    id: str
    created: int
    model: str
    system_fingerprint: str = ""
    usage: Usage | None = None


class ChatCompletion(_Response):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class ChatCompletionChunk(_Response):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChatChunkChoice]


class Completion(_Response):
    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]
