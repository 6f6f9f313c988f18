"""From a request's format and tools to the form of its reply, with the grammar that enforces it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.contracts.reply_form import ReplyForm, Thinking, Tool
from tokenmill.frontend.custom_tools import enforced_parameters
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.request import (
    Chat,
    Grammar,
    JsonSchema,
    OneOf,
    OutputFormat,
    Regex,
    Request,
)
from tokenmill.text.grammar import answers
from tokenmill.text.grammar.compiler import Stage
from tokenmill.text.grammar.schema import prepare_parameters
from tokenmill.text.messages import ToolDefinition
from tokenmill.text.reply_grammar import Calls, ReplyGrammar
from tokenmill.text.tool_formats.known import BARE_JSON, bare_json_beside


def completion_form(model: LoadedModel, request: Request) -> ReplyForm:
    answer = _lark_source(request.format)
    if answer is None:
        return ReplyForm(keeps_leading_space=True)
    _refuse_length_controls(request, "format")
    grammar = model.grammars.compile([Stage(answer)], "format")
    return ReplyForm(grammar=grammar, keeps_leading_space=True)


def chat_form(model: LoadedModel, request: Request, chat: Chat, thinking: Thinking) -> ReplyForm:
    answer = _lark_source(request.format)
    calls = _calls(model, chat)
    if answer is not None and chat.continue_final_message:
        raise BadRequestError(
            [
                "A message cannot be continued under ",
                ("format",),
                ", whose grammar starts the reply.",
            ],
            "continue_final_message",
        )
    template = model.chat_template
    is_free = answer is None and (calls is None or calls.choice != "required")
    if thinking == "optional" and not is_free and not template.knows_thinking:
        thinking = "off"
    form = ReplyForm(thinking, reasoning=template.reasoning, answer=template.answer)
    if calls is None and answer is None:
        return form
    field = "format" if calls is None else "tools"
    _refuse_length_controls(request, field)
    if calls is not None and calls.choice != "none":
        if calls.choice == "auto" and answer is None and calls.formats[0] != BARE_JSON:
            calls = replace(calls, formats=(calls.formats[0], bare_json_beside(calls.formats[0])))
        tools = tuple(calls.tools)
        form = replace(form, call_formats=calls.formats, tools=tools, calls_follow_text=not answer)
    if answer is not None and calls is not None:
        model.grammars.compile([Stage(answer)], "format")  # Blames the right field.
    stages = ReplyGrammar(model.grammars, form, answer, calls).stages()
    grammar = model.grammars.compile(stages, field)
    return replace(form, grammar=grammar, keeps_leading_space=answer is not None)


def _refuse_length_controls(request: Request, constrained_by: str) -> None:
    for name in ("min_tokens", "ignore_eos"):
        if request.options.get(name):
            raise BadRequestError.at(
                name, " cannot be used with ", (constrained_by,), ", whose grammar ends the reply."
            )


def _lark_source(format: OutputFormat | None) -> str | None:
    match format:
        case None:
            return None
        case JsonSchema(schema, strict):
            _check_size(schema, ("format", "schema"))
            return answers.from_schema(schema, ("format", "schema"), strict)
        case Regex(regex):
            _check_size(regex, ("format", "regex"))
            return answers.from_regex(regex)
        case OneOf(choices):
            _check_size(choices, ("format", "choice"))
            return answers.from_choices(choices)
        case Grammar(grammar):
            _check_size(grammar, ("format", "grammar"))
            return answers.from_ebnf(grammar, ("format", "grammar"))


def _calls(model: LoadedModel, chat: Chat) -> Calls | None:
    choice = chat.tool_choice
    if not chat.tools:
        if choice.mode == "required" or choice.names is not None:
            raise BadRequestError.at("tool_choice", " asks for a call, but tools is empty.")
        return None
    index_of = _index_by_name(chat.tools)
    tools = []
    for name in dict.fromkeys(index_of if choice.names is None else choice.names):
        if name not in index_of:
            raise BadRequestError.at("tool_choice", f" names {name}, which is not in tools.")
        definition = chat.tools[index_of[name]]
        path = ("tools", index_of[name], "parameters")
        parameters = {} if choice.mode == "none" else _parameters(definition, path)
        tools.append(Tool(name, parameters))
    return Calls((model.chat_template.call_format,), tools, choice.mode, choice.parallel)


def _index_by_name(definitions: Sequence[ToolDefinition]) -> dict[str, int]:
    index_of: dict[str, int] = {}
    for index, tool in enumerate(definitions):
        if index_of.setdefault(tool.name, index) != index:
            raise BadRequestError(f"Two tools are named {tool.name}.", ("tools", index, "name"))
    return index_of


def _parameters(tool: ToolDefinition, path: FieldPath) -> Mapping[str, Any]:
    _check_size(tool.parameters, path)
    if tool.input_grammar and (enforced := enforced_parameters(tool.name, tool.input_grammar)):
        return enforced
    return prepare_parameters(tool.parameters, path, bool(tool.strict))


def _check_size(value: object, path: FieldPath) -> None:
    size = len(value if isinstance(value, str) else json.dumps(value, default=str))
    if size > limits.MAX_GRAMMAR_CHARACTERS:
        problem = f" has {size} characters; the limit is {limits.MAX_GRAMMAR_CHARACTERS}."
        raise BadRequestError.at(path, problem)
