"""Generation after a history that may lose its oldest part, as Ollama's API specifies."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, takewhile

from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.contracts.request import Update
from tokenmill.frontend.events import End, Event, Text
from tokenmill.frontend.generation import Generation
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.request import Chat, Completions, Request
from tokenmill.text.messages import Message

# Ollama's default for `num_keep`. Models attend strongly to the first tokens (arXiv:2309.17453).
_KEPT_FIRST_TOKENS = 4


class GenerationWithHistory(Generation):
    """For a request of one prompt and one choice that has a `context`, or `drops_history`."""

    def __init__(self, model: LoadedModel, request: Request) -> None:
        self._context = request.context or []
        self._around_reply: tuple[Sequence[int], Sequence[int]] = ((), ())
        """The tokens of this exchange ahead of the reply's text, and those that close its turn."""
        self._reply: list[str] = []
        if self._context:
            model = replace(model, chat_template=model.chat_template.without_examples())
        super().__init__(model, request)

    @property
    def _room(self) -> int:
        """The length to which an overlong prompt is cut, so that the reply still has room."""
        reserve = self._window // 4
        return self._window - max(1, min(reserve, self._sampling.max_tokens or reserve))

    def _prepare_chat(self, chat: Chat) -> tuple[list[Prompt], ReplyForm]:
        try:
            (prompt,), form = super()._prepare_chat(chat)
        except ContextLengthError:
            if not self._request.drops_history or not (cuts := _cuts(chat.messages)):
                raise
            first = bisect_left(cuts[:-1], True, key=lambda cut: self._fits(_from(chat, cut)))
            shorter = _from(chat, cuts[first])
            self.truncated_messages = len(chat.messages) - len(shorter.messages)
            (prompt,), form = super()._prepare_chat(shorter)
        if self._request.context is not None:
            self._around_reply = self._turn_around_reply(chat, prompt)
        return [self._after_context(prompt, "messages")], form

    def _prepare_completions(self, given: Completions) -> tuple[list[Prompt], ReplyForm]:
        (prompt,), form = super()._prepare_completions(given)
        self._around_reply = (prompt.tokens, ())
        return [self._after_context(prompt, "prompts")], form

    def _fits(self, chat: Chat) -> bool:
        try:
            return len(self._chat_prompt(chat).prompt.tokens) <= self._room
        except ContextLengthError:
            return False

    def _after_context(self, prompt: Prompt, field: str) -> Prompt:
        if not (context := self._context):
            return prompt
        self.model.sampling.check_tokens((min(context), max(context)), ("context",))
        own = self._without_opening(prompt.tokens)
        if self._request.drops_history and len(context) + len(own) >= self._window:
            kept = max(0, self._room - len(own))
            first = min(kept, _KEPT_FIRST_TOKENS)
            self.truncated_tokens += len(context) - kept
            self._context = context[:first] + context[len(context) - (kept - first) :]
        tokens = [*self._context, *self._without_opening(prompt.tokens)]
        shift = len(tokens) - len(prompt.tokens)
        prompt = Prompt(tokens, [replace(a, start=a.start + shift) for a in prompt.attachments])
        self._check_prompt(prompt, field)
        return prompt

    def _without_opening(self, tokens: Sequence[int]) -> Sequence[int]:
        """A context has its own BOS."""
        opening = self.model.framing.opening() if self._context else []
        return tokens[len(opening) :] if list(tokens[: len(opening)]) == opening else tokens

    def _turn_around_reply(self, chat: Chat, prompt: Prompt) -> tuple[list[int], list[int]]:
        """The tokens that the chat template puts before and after a reply.

        They are found by rendering the chat with two different replies. Images are left out,
        because a `context` holds only token ids.
        """
        asked = [
            replace(message, content=[part for part in message.content if isinstance(part, str)])
            for message in chat.messages
        ]
        variables = chat.template_variables | {"add_generation_prompt": False}
        try:
            one, other = (
                self.model.chat_template.encode([*asked, Message("assistant", [text])], variables)
                for text in "ab"
            )
        except BadRequestError:  # A template for single turns has no way to close one.
            return [token for token in prompt.tokens if token >= 0], []
        start, end = _shared_length(one, other), _shared_length(one[::-1], other[::-1])
        return one[:start], self._closing(one[max(start, len(one) - end) :])

    def _closing(self, tail: list[int]) -> list[int]:
        """Up to the end token and its white space. Some templates go on to open another turn."""
        ends, spell = self.model.sampling.end_tokens, self.model.tokenizer.token_bytes
        stop = next((index + 1 for index, token in enumerate(tail) if token in ends), len(tail))
        return [*tail[:stop], *takewhile(lambda token: spell(token).isspace(), tail[stop:])]

    def events(self, update: Update) -> list[list[Event]]:
        groups = super().events(update)
        if self._request.context is not None:
            for event in chain.from_iterable(groups):
                if isinstance(event, Text):
                    self._reply.append(event.text)
                elif isinstance(event, End):
                    head, tail = self._around_reply
                    reply = self.model.infiller.encode_as_text("".join(self._reply))
                    event.context = [*self._context, *self._without_opening(head), *reply, *tail]
        return groups


def _cuts(messages: Sequence[Message]) -> list[int]:
    """Where a history may start: with a user's turn, or after the last with an assistant's.

    So a result is never parted from its call.
    """
    last = _last_question(messages)
    return [
        index
        for index, message in enumerate(messages)
        if index and message.role == ("user" if index <= last else "assistant")
    ]


def _from(chat: Chat, cut: int) -> Chat:
    """Of the messages before `cut`, only instructions and the user's last turn stay."""
    last = _last_question(chat.messages)
    kept = [
        message
        for index, message in enumerate(chat.messages)
        if index >= cut or index == last or message.role in ("system", "developer")
    ]
    return replace(chat, messages=kept)


def _last_question(messages: Sequence[Message]) -> int:
    return max((index for index, one in enumerate(messages) if one.role == "user"), default=-1)


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
