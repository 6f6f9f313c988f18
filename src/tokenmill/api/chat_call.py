"""A chat completion."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.api.call import Call, check_text_size
from tokenmill.api.loading import LoadedModel
from tokenmill.api.options import ChatRequest, parse
from tokenmill.api.reply_forms import chat_form, offered_tools
from tokenmill.api.results import (
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatDelta,
    ChatLogprobs,
    ChatMessage,
    Function,
    FunctionDelta,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.request import CallDelta, Delta


class ChatCall(Call[ChatCompletion, ChatCompletionChunk]):
    def __init__(self, model: LoadedModel, arguments: Mapping[str, Any]) -> None:
        options = parse(ChatRequest, arguments)
        super().__init__(model, options, bool(options.get("stream")))
        sampling = model.sampling.resolve(
            options, _max_tokens(options), _top_logprobs(options), options.get("prompt_logprobs")
        )
        messages, variables = options["messages"], _template_variables(options)
        check_text_size(sum(len(str(turn.get("content"))) for turn in messages), "messages")
        prompt = model.chat_template.prompt(
            messages, variables, offered_tools(options), model.context_window
        )
        self._check_prompts("messages", [prompt.tokens], sampling)
        form = chat_form(model, options, prompt.thinking)
        self.request = self._make_request("chatcmpl", [prompt.tokens], sampling, form)

    def _chunk(self, deltas: Sequence[Delta], usage: Usage | None) -> ChatCompletionChunk:
        choices = [
            ChatChunkChoice(delta=_streamed(delta), **self._choice_fields(delta))
            for delta in deltas
        ]
        return ChatCompletionChunk(choices=choices, **self._envelope(usage))

    def _whole(self, deltas: Sequence[Delta], usage: Usage | None) -> ChatCompletion:
        choices = [
            ChatChoice(message=_message(delta), **self._choice_fields(delta)) for delta in deltas
        ]
        return ChatCompletion(choices=choices, **self._envelope(usage))

    def _choice_fields(self, delta: Delta) -> dict[str, Any]:
        fields = super()._choice_fields(delta)
        if self.request.sampling.top_logprobs is not None:
            content = [self._token_logprob(entry) for entry in delta.logprobs]
            fields["logprobs"] = ChatLogprobs(content=content)
        return fields


def _message(delta: Delta) -> ChatMessage:
    calls = [
        ToolCall(id=_call_id(), function=Function(name=str(call.name), arguments=call.arguments))
        for call in delta.calls
    ]
    return ChatMessage(
        content=None if calls and not delta.text else delta.text,
        reasoning_content=delta.reasoning or None,
        tool_calls=calls or None,
    )


def _streamed(delta: Delta) -> ChatDelta:
    return ChatDelta(
        content=delta.text,
        reasoning_content=delta.reasoning or None,
        tool_calls=[_streamed_call(call) for call in delta.calls] or None,
    )


def _streamed_call(call: CallDelta) -> ToolCallDelta:
    function = FunctionDelta(name=call.name, arguments=call.arguments)
    if call.name is None:
        return ToolCallDelta(index=call.index, function=function)
    return ToolCallDelta(index=call.index, id=_call_id(), type="function", function=function)


def _call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _template_variables(options: ChatRequest) -> dict[str, Any]:
    given, effort = options.get("chat_template_kwargs") or {}, options.get("reasoning_effort")
    if effort is None:
        return given
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **given}


def _max_tokens(options: ChatRequest) -> int | None:
    spellings = (options.get("max_tokens"), options.get("max_completion_tokens"))
    return min((limit for limit in spellings if limit is not None), default=None)


def _top_logprobs(options: ChatRequest) -> int | None:
    if options.get("logprobs"):
        return options.get("top_logprobs") or 0
    if options.get("top_logprobs"):
        raise BadRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return None
