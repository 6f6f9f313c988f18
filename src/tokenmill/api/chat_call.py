"""A chat completion."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.api.call import Call, check_text_size
from tokenmill.api.loading import LoadedModel
from tokenmill.api.options import ChatRequest, parse
from tokenmill.api.results import (
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatLogprobs,
    ChatMessage,
    Usage,
)
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.request import Delta


class ChatCall(Call[ChatCompletion, ChatCompletionChunk]):
    def __init__(self, model: LoadedModel, arguments: Mapping[str, Any]) -> None:
        options = parse(ChatRequest, arguments)
        super().__init__(model, options, bool(options.get("stream")))
        if options.get("tools") or options.get("tool_choice") not in (None, "none", "auto"):
            raise BadRequestError("Tool calls are not supported.", "tools")
        sampling = model.sampling.resolve(
            options, _max_tokens(options), _top_logprobs(options), options.get("prompt_logprobs")
        )
        messages = options["messages"]
        check_text_size(sum(len(str(turn.get("content"))) for turn in messages), "messages")
        prompt = model.chat_template.encode(
            messages, options.get("chat_template_kwargs"), model.context_window
        )
        self.request = self._make_request("chatcmpl", "messages", [prompt], sampling)

    def _chunk(self, deltas: Sequence[Delta], usage: Usage | None) -> ChatCompletionChunk:
        choices = [
            ChatChunkChoice(delta=ChatMessage(content=delta.text), **self._choice_fields(delta))
            for delta in deltas
        ]
        return ChatCompletionChunk(choices=choices, **self._envelope(usage))

    def _whole(self, deltas: Sequence[Delta], usage: Usage | None) -> ChatCompletion:
        choices = [
            ChatChoice(message=ChatMessage(content=delta.text), **self._choice_fields(delta))
            for delta in deltas
        ]
        return ChatCompletion(choices=choices, **self._envelope(usage))

    def _choice_fields(self, delta: Delta) -> dict[str, Any]:
        fields = super()._choice_fields(delta)
        if self.request.sampling.top_logprobs is not None:
            content = [self._token_logprob(entry) for entry in delta.logprobs]
            fields["logprobs"] = ChatLogprobs(content=content)
        return fields


def _max_tokens(options: ChatRequest) -> int | None:
    spellings = (options.get("max_tokens"), options.get("max_completion_tokens"))
    return min((limit for limit in spellings if limit is not None), default=None)


def _top_logprobs(options: ChatRequest) -> int | None:
    if options.get("logprobs"):
        return options.get("top_logprobs") or 0
    if options.get("top_logprobs"):
        raise BadRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return None
