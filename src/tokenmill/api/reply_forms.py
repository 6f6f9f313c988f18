"""From the options `response_format`, `tools` and `tool_choice` to the form of a reply."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenmill.api import limits
from tokenmill.api.format_options import ResponseFormat, ToolDefinition
from tokenmill.api.loading import LoadedModel
from tokenmill.api.options import ChatOptions, CommonOptions
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.reply_form import ReplyForm, Thinking, Tool
from tokenmill.text.grammar import answers
from tokenmill.text.grammar.compiler import Stage
from tokenmill.text.grammar.routes import Calls, after_thinking, answers_or_calls
from tokenmill.text.grammar.schema import SchemaError, prepare_schema


def completion_form(model: LoadedModel, options: CommonOptions) -> ReplyForm:
    answer = _answer_source(options.get("response_format"))
    if answer is None:
        return ReplyForm(keeps_leading_space=True)
    _refuse_length_controls(options, "response_format")
    grammar = model.grammars.compile([Stage(answer)], "response_format")
    return ReplyForm(grammar=grammar, keeps_leading_space=True)


def chat_form(model: LoadedModel, options: ChatOptions, thinking: Thinking) -> ReplyForm:
    answer = _answer_source(options.get("response_format"))
    calls = _calls(model, options)
    if answer is not None and options.get("continue_final_message"):
        raise BadRequestError(
            "A message cannot be continued under response_format, whose grammar starts the reply.",
            "continue_final_message",
        )
    is_free = answer is None and (calls is None or calls.choice != "required")
    if thinking == "optional" and not is_free and not model.chat_template.knows_thinking:
        thinking = "off"
    form = ReplyForm(thinking)
    if calls is not None:
        stages, param = answers_or_calls(model.grammars, answer, calls), "tools"
        if calls.choice != "none":
            form = ReplyForm(thinking, calls.format.name, tuple(calls.tools), answer is None)
    elif answer is not None:
        stages, param = [Stage(answer)], "response_format"
    else:
        return form
    _refuse_length_controls(options, param)
    if answer is not None and calls is not None:
        model.grammars.compile([Stage(answer)], "response_format")  # Blames the right option.
    stages = after_thinking(model.grammars, thinking, stages)
    start_matters = answer is not None or (calls is not None and not calls.format.marker)
    grammar = model.grammars.compile(stages, param)
    return replace(form, grammar=grammar, keeps_leading_space=start_matters)


def offered_tools(options: ChatOptions) -> Sequence[ToolDefinition]:
    """The tools that the prompt lists."""
    return [] if options.get("tool_choice") == "none" else options.get("tools") or []


def _refuse_length_controls(options: CommonOptions, constrained_by: str) -> None:
    for name in ("min_tokens", "ignore_eos"):
        if options.get(name):
            raise BadRequestError(
                f"{name} cannot be used with {constrained_by}, whose grammar ends the reply.", name
            )


def _answer_source(format: ResponseFormat | None) -> str | None:
    if format is None:
        return None
    kind = format["type"]
    own = "schema" if kind == "json_object" else kind
    for name, value in format.items():
        if name not in ("type", own) and value is not None:
            param = f"response_format.{name}"
            raise BadRequestError(f"{param} does not go with the type {kind}.", param)
    if kind == "text":
        return None
    given: Any = format.get(own)
    param = f"response_format.{own}"
    if kind == "json_object" and given is None:
        return answers.from_schema({"type": "object"}, param)
    if given is None:
        raise BadRequestError(f"{param} is missing.", param)
    _check_size(given, param)
    match kind:
        case "json_object":
            return answers.from_schema(given, param)
        case "json_schema":
            return answers.from_schema(given["schema"], f"{param}.schema")
        case "regex":
            return answers.from_regex(given)
        case "choice":
            return answers.from_choices(given)
        case "grammar":
            return answers.from_ebnf(given, param)


def _calls(model: LoadedModel, options: ChatOptions) -> Calls | None:
    definitions, choice = options.get("tools") or [], options.get("tool_choice") or "auto"
    if not definitions:
        if choice not in ("none", "auto"):
            raise BadRequestError("tool_choice asks for a call, but tools is empty.", "tool_choice")
        return None
    index_of = _index_by_name(definitions)
    names, parallel = list(index_of), options.get("parallel_tool_calls") is not False
    if isinstance(choice, str):
        mode = choice
    elif choice["type"] == "function":
        mode, names, parallel = "required", [choice["function"]["name"]], False
    else:
        allowed = choice["allowed_tools"]
        mode, names = allowed["mode"], [tool["function"]["name"] for tool in allowed["tools"]]
    tools = []
    for name in dict.fromkeys(names):
        if name not in index_of:
            raise BadRequestError(
                f"tool_choice names {name}, which is not in tools.", "tool_choice"
            )
        index = index_of[name]
        parameters = {} if mode == "none" else _parameters(definitions[index], index)
        tools.append(Tool(name, parameters, _is_strict(definitions[index])))
    return Calls(model.chat_template.tool_format, tools, mode, parallel)


def _index_by_name(definitions: Sequence[ToolDefinition]) -> dict[str, int]:
    index_of: dict[str, int] = {}
    for index, definition in enumerate(definitions):
        name = definition["function"]["name"]
        if index_of.setdefault(name, index) != index:
            raise BadRequestError(f"Two tools are named {name}.", f"tools[{index}].function.name")
    return index_of


def _is_strict(definition: ToolDefinition) -> bool:
    return definition["function"].get("strict") is not False


def _parameters(definition: ToolDefinition, index: int) -> Mapping[str, Any]:
    function, param = definition["function"], f"tools[{index}].function.parameters"
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    _check_size(schema, param)
    if schema["type"] != "object":
        raise BadRequestError(f"{param}: at #, keyword 'type': it must be object.", param)
    try:
        return prepare_schema(schema, param, strict=_is_strict(definition))
    except SchemaError as error:
        if not error.can_be_dropped:
            raise
        hint = 'With "strict": false, the rest of the schema is enforced.'
        raise BadRequestError(f"{str(error).rstrip('.')}. {hint}", param) from None


def _check_size(value: object, param: str) -> None:
    size = len(value if isinstance(value, str) else json.dumps(value, default=str))
    if size > limits.MAX_GRAMMAR_CHARACTERS:
        raise BadRequestError(
            f"{param} has {size} characters; the limit is {limits.MAX_GRAMMAR_CHARACTERS}.", param
        )
