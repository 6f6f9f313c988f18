"""What the calls return, in the shapes of OpenAI's API."""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from tokenmill.contracts.request import FinishReason

_Value = TypeVar("_Value")
Omittable = Annotated[_Value | None, Field(exclude_if=lambda value: value is None)]
"""Left out of a dump where it is None."""


class Result(BaseModel):
    # Building every validator at import would delay each launch.
    model_config = ConfigDict(defer_build=True)


class PromptTokensDetails(Result):
    cached_tokens: int


class CompletionTokensDetails(Result):
    reasoning_tokens: int


class Usage(Result):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails
    extra: Omittable[dict[str, int | float]] = None
    """Timings, under MLC LLM's names."""


class TopLogprob(Result):
    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Result):
    content: list[ChatTokenLogprob]
    refusal: None = None


class Function(Result):
    name: str
    arguments: str


class ToolCall(Result):
    id: str
    type: Literal["function"] = "function"
    function: Function


class CustomInput(Result):
    name: str
    input: str


class CustomToolCall(Result):
    id: str
    type: Literal["custom"] = "custom"
    custom: CustomInput


class ChatMessage(Result):
    role: Literal["assistant"] = "assistant"
    content: str | None
    """None only where the reply is nothing but calls."""
    refusal: None = None
    reasoning_content: Omittable[str] = None
    tool_calls: Omittable[list[ToolCall | CustomToolCall]] = None
    function_call: Omittable[Function] = None
    """In place of `tool_calls`, for a request with `functions`."""


class FunctionDelta(Result):
    name: Omittable[str] = None
    arguments: str


class ToolCallDelta(Result):
    """The first one of a call has its id, type and name."""

    index: int
    id: Omittable[str] = None
    type: Omittable[Literal["function", "custom"]] = None
    function: Omittable[FunctionDelta] = None
    custom: Omittable[CustomInput] = None
    """A custom tool's call comes whole."""


class ChatDelta(Result):
    role: Omittable[Literal["assistant"]] = "assistant"
    content: str
    reasoning_content: Omittable[str] = None
    tool_calls: Omittable[list[ToolCallDelta]] = None
    function_call: Omittable[FunctionDelta] = None


class _Choice(Result):
    index: int
    finish_reason: Literal[FinishReason, "function_call"] | None = None
    stop_reason: Omittable[str] = None
    """The stop string that ended the choice."""
    prompt_logprobs: Omittable[list[ChatTokenLogprob | None]] = None
    """One for each prompt token. Nothing predicts the first, so it has None."""


class ChatChoice(_Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None = None


class ChatChunkChoice(_Choice):
    delta: ChatDelta
    logprobs: ChatLogprobs | None = None


class CompletionLogprobs(Result):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None = None


class _Response(Result):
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


class EncodedToken(Result):
    id: int
    start: int | None
    """With `end`, its characters in the input. Special tokens and a prompt's have none."""
    end: int | None
    label: Omittable[str] = None


class EncodedText(Result):
    object: Literal["pooling"] = "pooling"
    index: int
    tokens: list[EncodedToken]
    data: list[list[float]] | str
    """A row for each token: its vector, or its scores in the order of `labels`."""


class EncodedTexts(PooledResult):
    object: Literal["list"] = "list"
    labels: Omittable[list[str]] = None
    data: list[EncodedText]
