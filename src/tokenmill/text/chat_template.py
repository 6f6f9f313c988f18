"""Turns a conversation into a prompt, with the model's own template."""

import copy
import json
import re
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.reply_form import AnswerFormat, CallFormat, ReasoningFormat, Thinking
from tokenmill.text.alternation import render_accepted
from tokenmill.text.chat_defaults import ChatDefaults
from tokenmill.text.control_tokens import ControlTokenGuard
from tokenmill.text.messages import (
    Message,
    PlacedImage,
    ToolDefinition,
    Turn,
    fold_system_messages,
    has_result_images,
    images_of,
    refuse_images,
    to_turns,
    with_markers,
    with_result_images_from_user,
    without_result_images,
)
from tokenmill.text.sandbox import SandboxedTemplate
from tokenmill.text.template_traits import TemplateTraits
from tokenmill.text.thinking import (
    named_reasoning,
    thinking_after,
    unclosed_thoughts,
    within_thoughts,
)
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tool_formats import tool_turns
from tokenmill.text.tool_formats.known import GENERIC

Tools = Sequence[Mapping[str, Any]]

# Marks where a message that is to be continued ends. No message can guess it.
_OPEN_END = f"<{secrets.token_hex(16)}>"
# FireFunction's template takes its tools and the date as texts, in variables of its own.
_JOINS_FUNCTIONS = re.compile(r"\+ functions -?%\}")


class Images(Protocol):
    @property
    def row_token(self) -> int: ...

    @property
    def placeholder(self) -> str: ...

    @property
    def marker(self) -> str: ...

    def attach(
        self,
        rendered: str,
        encode: Callable[[str], list[int]],
        images: Sequence[PlacedImage],
        window: int | None,
        cache_salt: str | None,
    ) -> Prompt: ...


@dataclass(frozen=True)
class ChatPrompt:
    prompt: Prompt
    thinking: Thinking
    text: str = ""
    """What the template wrote."""


class ChatTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        variables: Mapping[str, Any],
        tokenizer: Tokenizer,
        prefix: Sequence[int] = (),
        images: Images | None = None,
        end_tokens: Collection[int] = (),
        defaults: ChatDefaults | None = None,
        image_refusal: str | None = None,
    ) -> None:
        self._image_refusal = image_refusal
        self._defaults = defaults or ChatDefaults()
        self._images = images
        self._prefix = prefix
        self._sources = sources
        self._variables = variables
        self._tokenizer = tokenizer
        placeholders = () if images is None else (images.placeholder,)
        self._guard = ControlTokenGuard(tokenizer, list(sources.values()), placeholders)
        self._compiled: dict[str, SandboxedTemplate] = {}
        self._with_functions = {name for name in sources if _JOINS_FUNCTIONS.search(sources[name])}
        ends = [text for token in end_tokens if (text := tokenizer.backend.id_to_token(token))]
        named = partial(named_reasoning, tokenizer.backend, sources.values())
        self._traits = TemplateTraits(self._render_as_given, ends, named)

    @property
    def own_call_format(self) -> CallFormat | None:
        return self._traits.formats.calls

    @property
    def call_format(self) -> CallFormat:
        return self.own_call_format or GENERIC

    @property
    def knows_thinking(self) -> bool:
        return self._traits.formats.reasoning is not None

    @property
    def reasoning(self) -> ReasoningFormat:
        return self._traits.formats.reasoning or ReasoningFormat()

    @property
    def answer(self) -> AnswerFormat:
        return self._traits.formats.answer

    def without_examples(self) -> "ChatTemplate":
        """For a chat whose earlier tokens hold the model's opening turns already."""
        template = copy.copy(self)
        template._defaults = replace(self._defaults, examples=())
        return template

    def encode(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[ToolDefinition] = (),
        continues: bool = False,
    ) -> list[int]:
        """The prompt's tokens, with transformers' token for each row of a picture."""
        tokens = self.prompt(messages, variables or {}, tools, None, continues).prompt.tokens
        image_token = 0 if self._images is None else self._images.row_token
        return [token if token >= 0 else image_token for token in tokens]

    def prompt(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        definitions: Sequence[ToolDefinition],
        window: int | None,
        continues: bool = False,
        cache_salt: str | None = None,
    ) -> ChatPrompt:
        """Render and tokenize a chat. With `continues`, the prompt ends within the last message.

        `window` is the context length in tokens, beyond which a huge prompt is refused early.
        """
        turns, images = self._turns_and_images(messages)
        turns, variables = self._defaults.turns(turns), self._defaults.variables(variables)
        thoughts = None
        if continues:
            last, turns[-1] = turns[-1], _left_open(turns[-1])
            thoughts = unclosed_thoughts(last["content"], self.reasoning) if turns[:-1] else None
        if thoughts is not None:
            turns.pop()  # Templates close or drop the thoughts of a message.
        hide = self._guard.hide
        turns = [hide(turn, keeps_markers=turn["role"] == "assistant") for turn in turns]
        tools: Tools = hide([tool.for_template() for tool in definitions])
        if self._images and images and not self._traits.writes_for_image(self._images.placeholder):
            turns = [with_markers(turn, self._images.marker) for turn in turns]
        render = partial(self._render_adapted, tools=tools, variables=hide(variables))
        rendered = render(turns)
        if self._lacks_thoughts(turns, rendered):
            rendered = render(tool_turns.with_thoughts_in_content(turns, self.reasoning))
        if continues and thoughts is None:
            rendered = _up_to_open_end(rendered)
        thinking = thinking_after(rendered, self.reasoning)
        if thoughts is not None:
            rendered = within_thoughts(rendered, self.reasoning) + hide(thoughts)
            thinking = "open"
        elif continues and turns[-1]["content"] != _OPEN_END and thinking == "optional":
            thinking = "off"
        if window is not None:
            self._tokenizer.refuse_huge(rendered, window, "messages")
        text = self._guard.reveal(rendered)
        if self._images is None:
            return ChatPrompt(Prompt(self._encode_whole(rendered)), thinking, text)
        prompt = self._images.attach(rendered, self._encode_whole, images, window, cache_salt)
        return ChatPrompt(prompt, thinking, text)

    def _turns_and_images(
        self, messages: Sequence[Message]
    ) -> tuple[list[Turn], list[PlacedImage]]:
        if self._images is None:
            messages = without_result_images(messages)
            refuse_images(images_of(messages), self._image_refusal)
            return to_turns(messages), []
        turns, placeholder = to_turns(messages), self._images.placeholder
        # A user's turn ends the model's, and templates then drop the thoughts behind its calls.
        if has_result_images(messages) and not self._traits.shows_images_in_results(placeholder):
            turns = with_result_images_from_user(turns)
        return turns, images_of(messages)

    def _encode_whole(self, rendered: str) -> list[int]:
        """The prefix is added only where the template has not written it."""
        tokens, prefix = self._guard.encode(rendered), list(self._prefix)
        return tokens if tokens[: len(prefix)] == prefix else [*prefix, *tokens]

    def encode_pair(self, query: str, document: str, instruction: str = "") -> list[int]:
        """A reranker's prompt. GGUF files have a plain template for it, and folders a chat's."""
        texts = self._guard.hide({"query": query, "document": document})
        if plain := self._sources.get("rerank"):
            rendered = re.sub(r"\{(query|document)\}", lambda place: texts[place[1]], plain)
        else:
            texts = ({"system": instruction} if instruction else {}) | texts
            turns: list[Turn] = [{"role": role, "content": text} for role, text in texts.items()]
            rendered = self._render(turns, (), {})
        if not all(text.strip() in rendered for text in texts.values()):
            raise BadRequestError(
                "The model's template has no place for a query and a document.", "model"
            )
        return self._guard.encode(rendered)

    def _lacks_thoughts(self, turns: list[Turn], rendered: str) -> bool:
        """Without the thoughts that led to a call, SmolLM3 answers its result by calling again."""
        return (
            any(map(tool_turns.has_thoughts_and_calls, turns))
            and any(self.reasoning.close in source for source in self._sources.values())
            and self._traits.takes_thoughts_only_in_content
            and thinking_after(rendered, self.reasoning) != "off"
        )

    def _render_adapted(self, turns: list[Turn], tools: Tools, variables: Mapping[str, Any]) -> str:
        if tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            turns, tools = self._adapt_tools(turns, tools)
        render = partial(self._render_request, tools=tools, variables=variables)
        has_both = any("tool_calls" in turn and turn["content"] for turn in turns)
        if has_both and not self._traits.shows_text_beside_calls:
            render = partial(tool_turns.render_text_before_calls, self.call_format, render)
        return render_accepted(self._adapt_system(turns), render)

    def _adapt_tools(self, turns: list[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        traits, format = self._traits, self.own_call_format
        if format is None:
            return self._guard.hide_added(tool_turns.with_generic_tools(turns, tools)), ()
        if not traits.formats.lists_tools:
            turns = tool_turns.with_tool_list(turns, tools, format)
        if traits.formats.shown_calls is None:
            turns = tool_turns.with_calls_in_content(turns, format)
        if not traits.shows_results:
            turns = tool_turns.with_results_from_user(turns)
        if not traits.shows_text_beside_calls and traits.shows_text_apart_from_calls:
            turns = tool_turns.with_text_apart_from_calls(turns)
        if not traits.takes_parallel_calls:
            turns = tool_turns.with_one_call_a_turn(turns)
        if traits.needs_short_ids:
            turns = tool_turns.with_short_ids(turns)
        return turns, [_complete(tool) for tool in tools]

    def _adapt_system(self, messages: list[Turn]) -> list[Turn]:
        system_at = [index for index, turn in enumerate(messages) if turn["role"] == "system"]
        if system_at and not self._traits.takes_first_system:
            return fold_system_messages(messages, keep_first=False)
        ends_otherwise = system_at and messages[-1]["role"] != "user"
        if ends_otherwise and self._traits.shows_system_only_in_last_turn:
            return fold_system_messages(messages, keep_first=False)
        if any(system_at) and not self._traits.takes_late_system:
            return fold_system_messages(messages, keep_first=True)
        return messages

    def _render_request(
        self, messages: list[Turn], tools: Tools, variables: Mapping[str, Any]
    ) -> str:
        """If the template fails, retry with `tools=[]` for no tools, and no effort for "none"."""
        try:
            return self._render(messages, tools, variables)
        except BadRequestError:
            respelled = dict(variables)
            if not tools:  # Some templates loop over the tools without a check.
                respelled.setdefault("tools", [])
            if respelled.get("reasoning_effort") == "none":  # `enable_thinking` says it too.
                del respelled["reasoning_effort"]
            if respelled != variables:
                with suppress(BadRequestError):
                    return self._render(messages, tools, respelled)
            raise

    def _render(self, messages: list[Turn], tools: Tools, variables: Mapping[str, Any]) -> str:
        turns = self._traits.with_parts(self._traits.in_style(messages))
        return self._render_as_given(turns, tools, variables)

    def _render_as_given(
        self, messages: list[Turn], tools: Tools, variables: Mapping[str, Any]
    ) -> str:
        uses_tools = tools or any("tool_calls" in turn for turn in messages)
        name = "tool_use" if uses_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise BadRequestError(
                "This model has no chat template, so it is probably a base model. "
                "Use plain completions, or give --chat-template for an instruct model whose "
                "files lack its template, as many in Ollama's library do.",
                "messages",
            )
        defaults: dict[str, Any] = {"add_generation_prompt": True, "documents": None}
        defaults["tools"] = tools or None
        if name in self._with_functions:
            functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            defaults |= {"functions": functions, "datetime": time.strftime("%b %d %Y")}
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


def _left_open(turn: Turn) -> Turn:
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
    """Templates count on the fields that a caller may leave out."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}
