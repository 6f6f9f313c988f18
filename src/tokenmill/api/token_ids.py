"""What users get of a model's tokenizer and chat template. The rest of those may change."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from typing_extensions import Required

from tokenmill.api.openai.schema import Conversation, Messages, TemplateOptions
from tokenmill.api.openai.to_request import field_name, to_chat
from tokenmill.contracts.errors import BadRequestError, reported_as
from tokenmill.frontend.generation import chat_tokens
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.validation import validate


class _EncodeArguments(TemplateOptions, total=False):
    messages: Required[Conversation]


class EngineTokenizer:
    def __init__(self, model: LoadedModel) -> None:
        self._tokenizer = model.tokenizer
        self._rows = range(model.plan.vocabulary_size)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise BadRequestError(f"text must be a string, not {type(text).__name__}.", "text")
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of token ids. Those that only pad a model's vocabulary have none."""
        for token in ids:
            if token not in self._rows and not self.has(token):
                raise BadRequestError(f"ids: the model has no token {token}.", "ids")
        return self._tokenizer.decode(ids, skip_special_tokens)

    def has(self, token: int) -> bool:
        return self._tokenizer.has(token)


class ConvTemplate:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    def encode(
        self,
        messages: Messages,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        continue_final_message: bool = False,
        model: str | None = None,
    ) -> list[int]:
        """The prompt that a chat with these arguments gets."""
        arguments = {
            "messages": messages,
            "chat_template_kwargs": chat_template_kwargs,
            "tools": tools,
            "continue_final_message": bool(continue_final_message),
        }
        checked = validate(_EncodeArguments, arguments)
        self._model.adapter_of(model)  # Refuses a misspelled name.
        with reported_as(partial(field_name, checked)):
            return chat_tokens(self._model.named(model), to_chat(checked["messages"], checked))
