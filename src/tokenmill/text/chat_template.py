"""Turns a conversation into a prompt, with the model's own template."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.control_tokens import ControlTokenGuard
from tokenmill.text.messages import Message, fold_system_messages, normalize
from tokenmill.text.sandbox import SandboxedTemplate
from tokenmill.text.tokenizer import Tokenizer

_PROBE = "tokenmill-probe"


class ChatTemplate:
    def __init__(
        self, sources: Mapping[str, str], named_tokens: Mapping[str, str], tokenizer: Tokenizer
    ) -> None:
        self._sources = sources
        self._named_tokens = named_tokens
        self._tokenizer = tokenizer
        self._guard = ControlTokenGuard(tokenizer)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        window: int | None = None,
    ) -> list[int]:
        """The prompt's tokens. BOS is there only if the template writes it."""
        conversation = self._guard.hide(self._adapt(normalize(messages)))
        rendered = self._render(conversation, self._guard.hide(variables or {}))
        if window is not None:
            self._tokenizer.refuse_huge(rendered, window, "messages")
        return self._guard.encode(rendered)

    def _adapt(self, messages: list[Message]) -> list[Message]:
        system_at = [index for index, turn in enumerate(messages) if turn["role"] == "system"]
        if system_at and not self._takes_first_system:
            return fold_system_messages(messages, keep_first=False)
        if any(system_at) and not self._takes_late_system:
            return fold_system_messages(messages, keep_first=True)
        return messages

    @cached_property
    def _takes_first_system(self) -> bool:
        return self._shows_probe(("system", _PROBE), ("user", "a"))

    @cached_property
    def _takes_late_system(self) -> bool:
        turns = [("system", "s"), ("user", "a"), ("assistant", "b")]
        return self._shows_probe(*turns, ("system", _PROBE), ("user", "c"))

    def _shows_probe(self, *turns: tuple[str, str]) -> bool:
        """Templates refuse some turns with an error, and drop others without one."""
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return _PROBE in self._render(messages, {})
        except BadRequestError:
            return False

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        if "default" not in self._sources:
            raise BadRequestError(
                "This model has no chat template, so it is probably a base model. "
                "Use plain completions, or an instruct model.",
                "messages",
            )
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render(
                {**self._named_tokens, **defaults, **variables, "messages": messages}
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRequestError(
                f"The model's chat template cannot render this conversation: {error}", "messages"
            ) from error

    @cached_property
    def _template(self) -> SandboxedTemplate:
        return SandboxedTemplate(self._sources["default"])
