"""Extractive question answering, in which a model points at the answer within a context."""

from dataclasses import replace

import numpy as np

from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.contracts.request import EncodeRequest, EngineRequest, Update
from tokenmill.frontend.events import ChoiceEnd, End, Event, Text
from tokenmill.frontend.generation import check_chat_size
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.request import Chat, Completions, Request
from tokenmill.frontend.request_cost import check_token_total
from tokenmill.frontend.validation import check_text_size
from tokenmill.ir.arrays import F32
from tokenmill.text.messages import PARAGRAPH, images_of, refuse_images, to_turns

# Both count tokens.
_LONGEST_ANSWER = 15
_OVERLAP = 128
_OPTIONS_FOR_GENERATED_TOKENS = (
    *("logit_bias", "allowed_token_ids", "bad_words"),
    *("min_tokens", "stop", "stop_token_ids"),
)


class Question:
    """A `PreparedRequest` for such a model. A long context is read in windows that overlap."""

    def __init__(self, model: LoadedModel, request: Request) -> None:
        _refuse_meaningless(request)
        self.model = model
        context, question = _context_and_question(request.input)
        is_chat = isinstance(request.input, Chat)
        field, last = ("messages", "message") if is_chat else ("prompts", "line")
        self._longest = request.options.get("max_tokens") or _LONGEST_ANSWER
        window = model.window_within(request.context_window)
        spelled = model.tokenizer.spell(context)
        self._context, tokens, self._offsets = spelled.text, spelled.tokens, spelled.spans
        model.tokenizer.refuse_huge(question, model.context_window, field, "Shorten the question.")
        asked = model.tokenizer.encode(question, add_special_tokens=False)
        if not asked or not tokens:
            problem = f" must have a context, and then the question as its last {last}."
            raise BadRequestError.at(field, problem)
        model.sampling.check_tokens([*asked, *tokens], (field,))
        room = window - model.framing.overhead(2) - len(asked)
        if room < max(1, window // 4):
            raise BadRequestError(
                f"The question has {len(asked)} tokens, and leaves no room for the context.", field
            )
        overlap = min(_OVERLAP, room // 2)
        self._starts = range(0, max(1, len(tokens) - overlap), room - overlap)
        check_token_total(len(self._starts) * window, field)
        self._lead = model.framing.frame([asked, [-1]])[0].index(-1)
        self._lengths = [min(room, len(tokens) - start) for start in self._starts]
        encoder_inputs = []
        for start in self._starts:
            framed, types = model.framing.frame([asked, tokens[start : start + room]])
            encoder_inputs.append(EncoderInput("encoder", framed, range(len(framed)), types))
        self.engine_request: EngineRequest | EncodeRequest = EncodeRequest(
            request.id, encoder_inputs, request.options.get("priority") or 0
        )
        self.prompt_tokens = sum(len(one.tokens) for one in encoder_inputs)

    def events(self, update: Update) -> list[list[Event]]:
        """The events that generating the answer would have given."""
        if update.error is not None:
            raise update.error
        assert update.stats is not None
        windows = zip(update.outputs, self._starts, self._lengths, strict=True)
        _, first, last = max(self._best_span(*window) for window in windows)
        text = self._context[self._offsets[first][0] : self._offsets[last][1]].strip()
        stats = replace(update.stats, completion_tokens=last + 1 - first, first_tokens=1)
        return [[Text(0, text), ChoiceEnd(0, "stop")], [End(stats)]]

    def _best_span(self, logits: F32, start: int, length: int) -> tuple[float, int, int]:
        """A window's likeliest answer: its log probability, and its first and last token.

        `logits` is [row, (start, end)].
        """
        inside = logits[self._lead : self._lead + length]
        # The first row means "no answer here", and competes with the context.
        inside = inside - np.logaddexp(np.logaddexp.reduce(inside), logits[0])
        extent = np.arange(length) - np.arange(length)[:, None]
        scores = np.where(
            (extent >= 0) & (extent < self._longest), inside[:, :1] + inside[:, 1], -np.inf
        )
        first, last = divmod(int(scores.argmax()), length)
        return float(scores[first, last]), start + first, start + last


def _refuse_meaningless(request: Request) -> None:
    """Sampling options such as temperature pass, because the answer is not sampled."""
    given = request.input
    asked = {
        **{name: request.options.get(name) for name in _OPTIONS_FOR_GENERATED_TOKENS},
        "logprobs": request.logprobs is not None,
        "prompt_logprobs": request.prompt_logprobs is not None,
        "format": request.format,
        "n": request.n != 1,
        "tools": isinstance(given, Chat) and given.tools,
        "continue_final_message": isinstance(given, Chat) and given.continue_final_message,
        "echo": isinstance(given, Completions) and given.echo,
        "suffix": isinstance(given, Completions) and given.fills_in_middle,
        "truncate_prompt_tokens": request.truncation is not None,
    }
    for name, value in asked.items():
        if value:
            raise BadRequestError.at(name, " has no meaning for a model that answers questions.")


def _context_and_question(given: Chat | Completions) -> tuple[str, str]:
    """The question is a chat's last message, or a prompt's last line."""
    if isinstance(given, Chat):
        check_chat_size(given)
        refuse_images(images_of(given.messages))
        *paragraphs, question = (turn["content"] for turn in to_turns(given.messages))
        return PARAGRAPH.join(paragraphs), question
    if len(given.prompts) != 1 or not isinstance(text := given.prompts[0], str):
        raise BadRequestError.at("prompts", " must be one text for a model that answers questions.")
    check_text_size(len(text), "prompts")
    context, _, question = text.rstrip().rpartition("\n")
    return context, question
