"""From OpenAI's bodies to our requests, and from our fields' names back to OpenAI's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from tokenmill.api.openai.history import to_messages
from tokenmill.api.openai.schema import (
    ChatBody,
    ChatOptions,
    ClassifyBody,
    CompletionBody,
    EmbeddingBody,
    EncodeBody,
    FunctionTool,
    MessageParam,
    RequestOptions,
    RerankBody,
    TemplateOptions,
    ToolParam,
)
from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.frontend.custom_tools import custom_tool
from tokenmill.frontend.fields import output_format, response_format_path
from tokenmill.frontend.request import (
    Chat,
    ClassifyRequest,
    Completions,
    EmbedRequest,
    Request,
    RerankRequest,
    TokensRequest,
    ToolChoice,
    Truncation,
    effort_variables,
    new_request_id,
    options_in,
)
from tokenmill.text.alternation import without_empty_last_answer
from tokenmill.text.messages import ToolDefinition


def field_name(body: Mapping[str, Any], path: FieldPath) -> FieldPath:
    match path:
        case ("prompts", *_):
            return ("prompt",)
        case ("messages", _, "content", _):
            return (*path, "image_url")
        case ("tools", *rest) if body.get("functions"):
            return ("functions", *rest)
        case ("tool_choice",) if body.get("function_call"):
            return ("function_call",)
        case ("tools", int(index), *rest):
            return ("tools", index, body["tools"][index].get("type", "function"), *rest)
        case ("format", *rest):
            return response_format_path(body.get("response_format"), tuple(rest))
    return path


def chat_request(body: ChatBody) -> Request:
    body = _with_functions_as_tools(body)
    chat = to_chat(body["messages"], body)
    variables = effort_variables(body.get("reasoning_effort")) | chat.template_variables
    chat = replace(chat, tool_choice=_tool_choice(body), template_variables=variables)
    limits = (body.get("max_tokens"), body.get("max_completion_tokens"))
    max_tokens = min((limit for limit in limits if limit is not None), default=None)
    if body.get("top_logprobs") and not body.get("logprobs"):
        raise BadRequestError.at("top_logprobs", " needs logprobs to be true.")
    logprobs = (body.get("top_logprobs") or 0) if body.get("logprobs") else None
    return _request(chat, body | {"max_tokens": max_tokens}, logprobs, "chatcmpl")


def completion_request(body: CompletionBody) -> Request:
    given = Completions(
        _listed(body["prompt"]),
        bool(body.get("echo")),
        add_special_tokens=body.get("add_special_tokens") is not False,
        suffix=body.get("suffix"),
    )
    return _request(given, body, body.get("logprobs"), "cmpl")


def embed_request(body: EmbeddingBody) -> EmbedRequest:
    return EmbedRequest(
        _listed(body["input"]),
        truncate=bool(body.get("truncate")),
        priority=body.get("priority") or 0,
        dimensions=body.get("dimensions"),
        prompt_name=body.get("prompt_name"),
    )


def rerank_request(body: RerankBody) -> RerankRequest:
    return RerankRequest(
        body["query"],
        [text if isinstance(text, str) else text["text"] for text in body["documents"]],
        truncate=bool(body.get("truncate")),
        priority=body.get("priority") or 0,
        max_tokens_per_doc=body.get("max_tokens_per_doc"),
        raw_scores=bool(body.get("raw_scores")),
    )


def tokens_request(body: EncodeBody) -> TokensRequest:
    return TokensRequest(
        _listed(body["input"]),
        truncate=bool(body.get("truncate")),
        priority=body.get("priority") or 0,
        raw_scores=bool(body.get("raw_scores")),
        prompt_name=body.get("prompt_name"),
    )


def classify_request(body: ClassifyBody) -> ClassifyRequest:
    return ClassifyRequest(
        [body["input"]] if isinstance(body["input"], str) else body["input"],
        truncate=bool(body.get("truncate")),
        priority=body.get("priority") or 0,
        raw_scores=bool(body.get("raw_scores")),
    )


def to_chat(messages: Sequence[MessageParam], options: TemplateOptions) -> Chat:
    history, continues = to_messages(messages), bool(options.get("continue_final_message"))
    return Chat(
        history if continues else without_empty_last_answer(history),
        list(map(_tool, options.get("tools") or ())),
        template_variables=options.get("chat_template_kwargs") or {},
        continue_final_message=continues,
    )


def _request(
    given: Chat | Completions, body: RequestOptions, logprobs: int | None, id_prefix: str
) -> Request:
    if body.get("stream_options") and not body.get("stream"):
        raise BadRequestError.at("stream_options", " needs stream to be true.")
    return Request(
        given,
        options_in(body),
        format=output_format(body.get("response_format"), ("response_format",)),
        n=body.get("n") or 1,
        logprobs=logprobs,
        prompt_logprobs=body.get("prompt_logprobs"),
        model=body.get("model"),
        cache_salt=body.get("cache_salt") or "",
        id=body.get("request_id") or new_request_id(id_prefix),
        truncation=_truncation(body),
        shows_control_tokens=body.get("skip_special_tokens") is False,
        shows_stop_string=bool(body.get("include_stop_str_in_output")),
    )


def _truncation(body: RequestOptions) -> Truncation | None:
    if (most := body.get("truncate_prompt_tokens")) is None:
        return None
    return Truncation(None if most == -1 else most, body.get("truncation_side") or "left")


def _listed(given: str | list[Any]) -> list[Any]:
    """One text, or one list of token ids, becomes a list of one."""
    is_single = isinstance(given, str) or not given or isinstance(given[0], int)
    return [given] if is_single else cast(list[Any], given)


def _with_functions_as_tools(body: ChatBody) -> ChatBody:
    """`functions` and `function_call` are the API's first form of tools, with one call a turn."""
    functions, choice = body.get("functions"), body.get("function_call")
    if not functions:
        if isinstance(choice, dict) or (choice == "none" and body.get("tools")):
            raise BadRequestError.at("function_call", " needs functions. Tools have tool_choice.")
        return body
    if body.get("tools"):
        raise BadRequestError("Give either functions or tools.", "functions")
    body = body.copy()
    body["tools"] = [{"function": function} for function in functions]
    body["parallel_tool_calls"] = False
    if isinstance(choice, dict):
        body["tool_choice"] = {"function": choice}
    elif choice is not None:
        body["tool_choice"] = choice
    return body


def _tool(tool: ToolParam) -> ToolDefinition:
    if "function" in tool:
        return ToolDefinition(**cast(FunctionTool, tool)["function"])
    custom = tool["custom"]
    grammar = (custom.get("format") or {}).get("grammar")
    return custom_tool(custom["name"], custom.get("description"), grammar)


def _tool_choice(options: ChatOptions) -> ToolChoice:
    choice: Any = options.get("tool_choice") or "auto"
    parallel = options.get("parallel_tool_calls") is not False
    if isinstance(choice, str):
        return ToolChoice(cast(Any, choice), None, parallel)
    if allowed := choice.get("allowed_tools"):
        return ToolChoice(allowed["mode"], list(map(_chosen_name, allowed["tools"])), parallel)
    return ToolChoice("required", [_chosen_name(choice)], parallel=False)


def _chosen_name(tool: Mapping[str, Any]) -> str:
    return str(tool[tool.get("type", "function")]["name"])
