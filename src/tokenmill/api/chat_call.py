"""A chat completion."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenmill.api.call import check_text_size
from tokenmill.api.generation_call import GenerationCall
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
from tokenmill.text.chat_template import ChatPrompt
from tokenmill.text.messages import (
    PARAGRAPH,
    has_text,
    images_of,
    normalize,
    refuse_images,
    text_length,
)


class ChatCall(GenerationCall[ChatCompletion, ChatCompletionChunk]):
    def __init__(self, model: LoadedModel, arguments: Mapping[str, Any]) -> None:
        options = parse(ChatRequest, arguments)
        model = model.named(options.get("model"))
        model.require("generate", "answer", "caption")
        super().__init__(model, options, bool(options.get("stream")))
        self.sampling = model.sampling.resolve(
            options, _max_tokens(options), _top_logprobs(options), options.get("prompt_logprobs")
        )
        messages = options["messages"]
        check_text_size(text_length(messages), "messages")
        if model.plan.task == "answer":
            refuse_images(images_of(messages))
            *context, question = (turn["content"] for turn in normalize(messages))
            self._ask("chatcmpl", PARAGRAPH.join(context), question, "messages")
            return
        chat = self._prompt(options)
        self._check_prompts("messages", [chat.prompt])
        form = chat_form(model, options, chat.thinking)
        if options.get("continue_final_message"):
            form = replace(form, keeps_leading_space=True)
        self._set_request("chatcmpl", [chat.prompt], form)

    def _prompt(self, options: ChatRequest) -> ChatPrompt:
        model, messages = self.model, options["messages"]
        if model.pictures is not None and model.plan.source is not None:
            source = model.pictures.as_source(images_of(messages), model.plan.source.start_tokens)
            if has_text(messages):
                problem = "This model describes an image and reads no text. Send the image alone."
                raise BadRequestError(problem, "messages")
            return ChatPrompt(source, "off")
        variables, tools = _template_variables(options), offered_tools(options)
        continues = bool(options.get("continue_final_message"))
        chat = model.chat_template.prompt(
            messages, variables, tools, model.context_window, continues
        )
        if not chat.prompt.attachments:
            return ChatPrompt(self._prompt_of(chat.prompt.tokens, "messages"), chat.thinking)
        model.sampling.check_tokens(
            (token for token in chat.prompt.tokens if token >= 0), "messages"
        )
        return chat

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
        if self.sampling.top_logprobs is not None:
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
