"""Turns a conversation into a prompt, with the model's own template."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.reply_form import Thinking
from tokenmill.text import tool_history
from tokenmill.text.control_tokens import ControlTokenGuard
from tokenmill.text.generic_tools import with_generic_tools
from tokenmill.text.messages import (
    ImagePart,
    Message,
    fold_system_messages,
    images_of,
    in_parts,
    normalize,
    refuse_images,
)
from tokenmill.text.sandbox import SandboxedTemplate
from tokenmill.text.template_traits import TemplateTraits
from tokenmill.text.thinking import knows_thinking, thinking_after
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tool_formats.base import ToolFormat
from tokenmill.text.tool_formats.registry import GENERIC

Tools = Sequence[Mapping[str, Any]]

# Marks where a message that is to be continued ends. No message can guess it.
_OPEN_END = f"<{secrets.token_hex(16)}>"


class Images(Protocol):
    @property
    def token(self) -> int | None: ...

    def attach(
        self, tokens: Sequence[int], images: Sequence[ImagePart], window: int | None
    ) -> Prompt: ...


@dataclass(frozen=True)
class ChatPrompt:
    prompt: Prompt
    thinking: Thinking


class ChatTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        variables: Mapping[str, Any],
        tokenizer: Tokenizer,
        prefix: Sequence[int] = (),
        images: Images | None = None,
    ) -> None:
        self._images = images
        self._prefix = prefix
        self._sources = sources
        self._variables = variables
        self._tokenizer = tokenizer
        self._guard = ControlTokenGuard(tokenizer, list(sources.values()))
        self._compiled: dict[str, SandboxedTemplate] = {}
        self._traits = TemplateTraits(lambda messages, tools: self._render(messages, tools, {}))

    @property
    def tool_format(self) -> ToolFormat:
        return self._traits.tool_format or GENERIC

    @property
    def knows_thinking(self) -> bool:
        return knows_thinking(self._tokenizer.backend, self._sources.values())

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        tools: Tools = (),
        continues: bool = False,
    ) -> list[int]:
        """The prompt's tokens. BOS is there only if the template writes it."""
        tokens = self.prompt(messages, variables or {}, tools, None, continues).prompt.tokens
        image_token = (self._images and self._images.token) or 0
        return [token if token >= 0 else image_token for token in tokens]

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tools: Tools,
        window: int | None,
        continues: bool = False,
    ) -> ChatPrompt:
        """With `continues`, the prompt ends within the last message."""
        turns, images = normalize(messages), images_of(messages)
        if continues:
            turns[-1] = _left_open(turns[-1])
        if self._images is None:
            refuse_images(images)
        hide = self._guard.hide
        turns = [hide(turn, keeps_markers=turn["role"] == "assistant") for turn in turns]
        tools = hide(tools)
        if tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            turns, tools = self._adapt_tools(turns, tools)
            turns = self._guard.hide_added(turns)
        rendered = self._render(self._adapt_system(turns), tools, hide(variables))
        if continues:
            rendered = _up_to_open_end(rendered)
        thinking = thinking_after(rendered)
        if continues and turns[-1]["content"] != _OPEN_END and thinking == "optional":
            thinking = "off"
        if window is not None:
            self._tokenizer.refuse_huge(rendered, window, "messages")
        tokens = self._guard.encode(rendered)
        if self._images is None:
            return ChatPrompt(Prompt([*self._prefix, *tokens]), thinking)
        # Processors add BOS only where it is missing.
        if tokens[: len(self._prefix)] != list(self._prefix):
            tokens = [*self._prefix, *tokens]
        return ChatPrompt(self._images.attach(tokens, images, window), thinking)

    def _adapt_tools(self, turns: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        traits = self._traits
        if traits.tool_format is None:
            return with_generic_tools(turns, tools), ()
        if traits.needs_text_apart_from_calls:
            turns = tool_history.with_text_apart_from_calls(turns)
        if not traits.takes_parallel_calls:
            turns = tool_history.with_one_call_a_turn(turns)
        if traits.tool_format.short_ids:
            turns = tool_history.with_short_ids(turns)
        return turns, [_complete(tool) for tool in tools]

    def _adapt_system(self, messages: list[Message]) -> list[Message]:
        system_at = [index for index, turn in enumerate(messages) if turn["role"] == "system"]
        if system_at and not self._traits.takes_first_system:
            return fold_system_messages(messages, keep_first=False)
        if any(system_at) and not self._traits.takes_late_system:
            return fold_system_messages(messages, keep_first=True)
        return messages

    def _render(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        uses_tools = tools or any("tool_calls" in turn for turn in messages)
        name = "tool_use" if uses_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise BadRequestError(
                "This model has no chat template, so it is probably a base model. "
                "Use plain completions, or an instruct model.",
                "messages",
            )
        if self._images is not None:
            messages = list(map(in_parts, messages))
        defaults = {"add_generation_prompt": True, "tools": tools or None, "documents": None}
        try:
            if name not in self._compiled:
                self._compiled[name] = SandboxedTemplate(self._sources[name])
            return self._compiled[name].render(
                {**self._variables, **defaults, **variables, "messages": messages}
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRequestError(
                f"The model's chat template cannot render this conversation: {error}", "messages"
            ) from error


def _left_open(turn: Message) -> Message:
    if turn["role"] != "assistant" or "tool_calls" in turn:
        raise BadRequestError(
            "Only an assistant's message without tool calls can be continued.", "messages"
        )
    return turn | {"content": turn["content"] + _OPEN_END}


def _up_to_open_end(rendered: str) -> str:
    start, found, _ = rendered.partition(_OPEN_END)
    if not found:
        raise BadRequestError(
            "The model's chat template drops the last message, so it cannot be continued.",
            "messages",
        )
    return start


def _complete(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates count on the fields that OpenAI's API lets a caller leave out."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}
