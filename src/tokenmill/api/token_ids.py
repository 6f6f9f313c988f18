"""What users get of a model's tokenizer and chat template. The rest of those may change."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import TypedDict

from tokenmill.api.loading import LoadedModel
from tokenmill.api.options import Conversation, Messages
from tokenmill.api.validation import validate
from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.chat_template import Tools


class _Chat(TypedDict):
    messages: Conversation


class EngineTokenizer:
    def __init__(self, model: LoadedModel) -> None:
        self._tokenizer = model.tokenizer
        self._rows = range(model.plan.vocabulary_size)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise BadRequestError(f"text must be a string, not {type(text).__name__}.", "text")
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The rows that pad a model's vocabulary have no text."""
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
        tools: Tools = (),
        continue_final_message: bool = False,
        model: str | None = None,
    ) -> list[int]:
        """The prompt that a chat with these arguments gets."""
        checked = validate(_Chat, {"messages": messages})["messages"]
        self._model.adapter_of(model)  # Refuses a misspelled name.
        template = self._model.named(model).chat_template
        return template.encode(checked, chat_template_kwargs, tools, continue_final_message)
