"""Generating text: from a `Request` to prompts, and from the engine's deltas to events."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.contracts.prompt import EncoderInput, Prompt
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.contracts.request import (
    ALTERNATIVE,
    Delta,
    EncodeRequest,
    EngineRequest,
    TokenLogprob,
    Update,
)
from tokenmill.frontend.beam_options import beam_params
from tokenmill.frontend.custom_tools import has_unenforced_grammar
from tokenmill.frontend.encoder_inputs import source_prompt
from tokenmill.frontend.events import (
    LOWEST_LOGPROB,
    Call,
    ChoiceEnd,
    End,
    Event,
    Logprobs,
    PromptLogprobs,
    Reasoning,
    ScoredToken,
    Text,
)
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.reply_forms import chat_form, completion_form
from tokenmill.frontend.request import Chat, Completions, Request
from tokenmill.frontend.request_cost import check_echoed, check_logprobs, check_token_total
from tokenmill.frontend.validation import check_text_size, excess_in_json
from tokenmill.ir.arrays import indices
from tokenmill.text.chat_template import ChatPrompt
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.messages import has_result_images, has_text, images_of, text_length
from tokenmill.text.tokenizer import repair


def check_chat_size(chat: Chat) -> None:
    """A dialect may make several messages or tools of one of its own, so they are counted here."""
    if not 1 <= len(chat.messages) <= limits.MAX_MESSAGES:
        problem = f" must have from 1 to {limits.MAX_MESSAGES} messages, not {len(chat.messages)}."
        raise BadRequestError.at("messages", problem)
    if len(chat.tools) > limits.MAX_TOOLS:
        problem = f" has {len(chat.tools)} tools; the limit is {limits.MAX_TOOLS}."
        raise BadRequestError.at("tools", problem)
    check_text_size(text_length(chat.messages), "messages")
    # Templates get these parsed.
    arguments = [call.arguments for message in chat.messages for call in message.calls]
    texts = [text for text in arguments if isinstance(text, str)]
    if excess := excess_in_json(*texts):
        raise BadRequestError.at("messages", f": the arguments of its calls have {excess}.")


def chat_tokens(model: LoadedModel, chat: Chat) -> list[int]:
    """The prompt that the chat template makes, however long it is."""
    check_chat_size(chat)
    return model.chat_template.encode(
        chat.messages, chat.template_variables, chat.tools, chat.continue_final_message
    )


class Generation:
    """A `PreparedRequest` for a model that generates text or captions."""

    def __init__(self, model: LoadedModel, request: Request) -> None:
        self.model = model
        self._request = request
        self._window = model.window_within(request.context_window)
        given = request.input
        model.require(*(("generate", "caption") if isinstance(given, Chat) else ("generate",)))
        self._sampling = model.sampling.resolve(
            request.options,
            is_constrained=bool(request.format or (isinstance(given, Chat) and given.tools)),
            top_logprobs=request.logprobs,
            prompt_top_logprobs=_prompt_top_logprobs(request),
        )
        self._sampling = replace(self._sampling, shows_control_tokens=request.shows_control_tokens)
        self.ignored: tuple[str, ...] = ()
        self.truncated_tokens = self.truncated_messages = 0
        self._prompt_ids: list[list[int]] = []
        self._echoes: list[str] = []
        self._scored_prompts: dict[tuple[int, bool], list[ScoredToken]] = {}
        """By the prompt's index, and whether they are its echo. Its choices share them."""
        self._offsets: dict[int, _TextOffsets] = {}
        """By choice, for plain completions that have begun."""
        if isinstance(given, Chat):
            prompts, self._form = self._prepare_chat(given)
        else:
            prompts, self._form = self._prepare_completions(given)
        if self._window < model.context_window:
            room = self._window - max(len(one.tokens) - one.source_length for one in prompts)
            asked = self._sampling.max_tokens
            most = room if asked is None else min(asked, room)
            self._sampling = replace(self._sampling, max_tokens=most)
        self.prompt_tokens = sum(prompt.given_length for prompt in prompts)
        budget = model.sampling.thinking_budget(
            request.options, self._form, isinstance(given, Chat)
        )
        self._sampling = replace(self._sampling, thinking_budget=budget)
        beams = beam_params(
            request,
            self._sampling,
            model.sampling.beam_defaults,
            self._form.grammar is not None,
            model.plan.vocabulary_size,
        )
        self._sampling = replace(self._sampling, beams=beams)
        self._check_cost()
        self.engine_request: EngineRequest | EncodeRequest = EngineRequest(
            id=request.id,
            prompts=prompts,
            sampling=self._sampling,
            form=self._form,
            n=request.n,
            cache_salt=request.cache_salt,
            adapter=model.adapter_of(request.model),
            priority=request.options.get("priority") or 0,
        )

    # From the request to prompts

    def _check_cost(self) -> None:
        request = self._request
        tokens = self.prompt_tokens * request.n
        check_token_total(tokens, "n" if request.n > 1 else "prompts")
        if (beams := self._sampling.beams) is not None:
            check_token_total(self.prompt_tokens * beams.width, "num_beams")
        counts = {"prompt_logprobs": request.prompt_logprobs}
        if isinstance(request.input, Completions) and request.input.echo:
            counts["logprobs"] = request.logprobs
            self._echoes = list(map(self._echo, request.input.prompts, self._prompt_ids))
            check_echoed(sum(map(len, self._echoes)) * request.n, "echo")
        total = 0
        for field, alternatives in counts.items():
            if alternatives is not None:
                total += tokens * (1 + alternatives)
                check_logprobs(total, field)

    def _prepare_chat(self, chat: Chat) -> tuple[list[Prompt], ReplyForm]:
        check_chat_size(chat)
        rendered = self._chat_prompt(chat)
        self._check_prompt(rendered.prompt, "messages")
        form = chat_form(self.model, self._request, chat, rendered.thinking)
        if any(map(has_unenforced_grammar, chat.tools)):
            self.ignored += ("tools.format",)
        if chat.continue_final_message:
            form = replace(form, keeps_leading_space=True)
        return [rendered.prompt], form

    def _chat_prompt(self, chat: Chat) -> ChatPrompt:
        model, messages = self.model, chat.messages
        if model.pictures is not None and model.plan.source is not None:
            source = model.pictures.as_source(images_of(messages), model.plan.source.start_tokens)
            if has_text(messages):
                problem = "This model describes an image and reads no text. Send the image alone."
                raise BadRequestError(problem, "messages")
            return ChatPrompt(source, "off")
        if model.pictures is None and has_result_images(messages):
            self.ignored = ("tool_result.image",)
        sees_images = model.pictures is not None and bool(images_of(messages))
        is_cut = self._request.truncation is not None and not sees_images
        rendered = model.chat_template.prompt(
            messages,
            chat.template_variables,
            chat.tools,
            None if is_cut else model.context_window,
            chat.continue_final_message,
            self._request.cache_salt,
        )
        tokens = rendered.prompt.tokens
        if not rendered.prompt.attachments:
            prompt = self._prompt_of(self._truncated(tokens), "messages")
            return ChatPrompt(prompt, rendered.thinking)
        if len(self._truncated(tokens)) < len(tokens):
            raise BadRequestError("A prompt with images cannot be truncated.", "messages")
        model.sampling.check_tokens((token for token in tokens if token >= 0), ("messages",))
        return rendered

    def _prepare_completions(self, given: Completions) -> tuple[list[Prompt], ReplyForm]:
        if len(given.prompts) * self._request.n > limits.MAX_SEQUENCES:
            problem = f"The number of prompts times n may be at most {limits.MAX_SEQUENCES}."
            raise BadRequestError(problem, "prompts")
        check_text_size(sum(map(len, given.prompts)), "prompts")
        if given.fills_in_middle:
            each: Iterable[list[int]] = self._infill_prompts(given)
        else:
            each = (
                self._truncated(self._tokenize(prompt, given.add_special_tokens))
                for prompt in given.prompts
            )
        prompts = []
        for tokens in each:  # Lazy, so an overlong prompt fails before the rest is tokenized.
            self._prompt_ids.append(tokens)
            prompts.append(self._prompt_of(tokens, "prompts"))
            self._check_prompt(prompts[-1], "prompts")
        form = completion_form(self.model, self._request)
        # An encoder-decoder's reply does not continue the prompt, so it starts without a space.
        if self.model.plan.source is not None and form.grammar is None:
            form = replace(form, keeps_leading_space=False)
        return prompts, form

    def _infill_prompts(self, given: Completions) -> list[list[int]]:
        model, suffix, most = self.model, given.suffix or "", self._most_prompt_tokens()
        model.infiller.require()
        if given.echo:
            raise BadRequestError.at("echo", " cannot be used with ", ("suffix",), ".")
        shared = len(suffix) + sum(len(file.name) + len(file.text) for file in given.files or ())
        check_text_size(shared * len(given.prompts), "suffix")
        if not self._request.options.get("ignore_eos"):
            ends = {end for end in model.infiller.end_tokens if end < model.plan.vocabulary_size}
            self._sampling = replace(self._sampling, stop_tokens=self._sampling.stop_tokens | ends)
        opening = model.framing.opening() if given.add_special_tokens else []
        prompts = []
        for prefix in given.prompts:
            if most is None:
                whole = prefix + suffix if isinstance(prefix, str) else suffix
                model.tokenizer.refuse_huge(whole, model.context_window, "prompts")
            tokens, lost = model.infiller.prompt(opening, prefix, suffix, given.files, most)
            self.truncated_tokens += lost
            prompts.append(tokens)
        return prompts

    def _tokenize(self, prompt: str | list[int], add_special_tokens: bool) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        if self._request.truncation is None:
            self.model.tokenizer.refuse_huge(prompt, self.model.context_window, "prompts")
        return self.model.tokenizer.encode(prompt, add_special_tokens)

    def _most_prompt_tokens(self) -> int | None:
        """None unless the request asks for truncation."""
        if (truncation := self._request.truncation) is None:
            return None
        window, reply = self._window, self._sampling.max_tokens
        room = window - (reply if reply is not None and reply < window else 1)
        return truncation.most_tokens or room

    def _truncated(self, tokens: Sequence[int]) -> list[int]:
        if (truncation := self._request.truncation) is None:
            return list(tokens)
        kept = min(len(tokens), self._most_prompt_tokens() or len(tokens))
        self.truncated_tokens += len(tokens) - kept
        return list(tokens[len(tokens) - kept :] if truncation.side == "left" else tokens[:kept])

    def _prompt_of(self, tokens: Sequence[int], field: str) -> Prompt:
        """For an encoder-decoder model, the tokens are the source."""
        self.model.sampling.check_tokens(tokens, (field,))
        if (source := self.model.plan.source) is None or not tokens:
            return Prompt(tokens)
        encoder_input = EncoderInput("encoder", tokens, range(len(tokens)))
        return source_prompt(encoder_input, indices(tokens).tobytes(), source.start_tokens)

    def _check_prompt(self, prompt: Prompt, field: str) -> None:
        window = self._window
        if not prompt.tokens:
            raise BadRequestError.at(field, ": the prompt has no tokens.")
        if prompt.source_length > window:
            raise ContextLengthError(prompt.source_length, window, (field,), remedy="Shorten it.")
        own_length = len(prompt.tokens) - prompt.source_length
        if own_length + (self._sampling.max_tokens != 0) > window:
            raise ContextLengthError(own_length, window, (field,))
        if prompt.attachments and self._sampling.prompt_top_logprobs is not None:
            problem = "A prompt that goes through an encoder has no log probabilities."
            raise BadRequestError(problem, "prompt_logprobs")

    # From the engine's deltas to events

    def events(self, update: Update) -> list[list[Event]]:
        if update.error is not None:
            raise update.error
        groups = [self._delta_events(delta) for delta in update.deltas if _has_news(delta)]
        if update.stats is not None:
            groups.append([End(update.stats)])
        return groups

    def _delta_events(self, delta: Delta) -> list[Event]:
        choice, request = delta.index, self._request
        events: list[Event] = []
        if isinstance(request.input, Completions) and choice not in self._offsets:
            events += self._begin_completion(request.input, delta)
        if delta.prompt_logprobs is not None and request.prompt_logprobs is not None:
            events.append(PromptLogprobs(choice, self._scored_prompt(delta, is_echo=False)))
        if delta.logprobs:
            scored = self._scored(delta.logprobs, request.logprobs, self._offsets.get(choice))
            events.append(Logprobs(choice, scored))
        if delta.reasoning:
            events.append(Reasoning(choice, delta.reasoning))
        if delta.text:
            events.append(Text(choice, delta.text))
        if delta.stop_string and request.shows_stop_string:
            events.append(Text(choice, delta.stop_string))
        for call in delta.calls:
            events.append(Call(choice, call.index, call.name, call.arguments))
        if delta.finish_reason is not None:
            events.append(ChoiceEnd(choice, delta.finish_reason, delta.stop_string))
        return events

    def _begin_completion(self, given: Completions, delta: Delta) -> list[Event]:
        """The events that echo the choice's prompt, if that is asked for."""
        tokenizer, number = self.model.tokenizer, delta.index // self._request.n
        events: list[Event] = []
        echoed = ""
        if given.echo:
            if self._request.logprobs is not None and delta.prompt_logprobs is not None:
                events.append(Logprobs(delta.index, self._scored_prompt(delta, is_echo=True)))
            echoed = self._echoes[number]
            events.append(Text(delta.index, echoed))
        visible = tokenizer.control_tokens if self._request.shows_control_tokens else ()
        detokenizer = Detokenizer(tokenizer, self._form.keeps_leading_space, visible)
        self._offsets[delta.index] = _TextOffsets(detokenizer, len(echoed))
        return events

    def _scored_prompt(self, delta: Delta, is_echo: bool) -> list[ScoredToken]:
        request, entries = self._request, delta.prompt_logprobs or ()
        number = delta.index // request.n
        if (scored := self._scored_prompts.get((number, is_echo))) is not None:
            return scored
        if is_echo:
            assert isinstance(request.input, Completions)
            first = TokenLogprob(self._prompt_ids[number][0], 0.0, ())
            offsets = _TextOffsets(self._echo_detokenizer(request.input.prompts[number]), 0)
            scored = self._scored([first, *entries], request.logprobs, offsets)
            scored[0].logprob = None
        else:
            scored = self._scored(entries, request.prompt_logprobs, None)
        self._scored_prompts[number, is_echo] = scored
        return scored

    def _echo(self, prompt: str | list[int], tokens: Sequence[int]) -> str:
        if isinstance(prompt, str) and not self.truncated_tokens:
            return repair(prompt)
        detokenizer = self._echo_detokenizer(prompt)
        return "".join(map(detokenizer.add, tokens)) + detokenizer.finish()

    def _echo_detokenizer(self, prompt: str | list[int]) -> Detokenizer:
        """An echo shows the control tokens that the caller wrote, but not an added BOS."""
        shown = {
            token
            for spelling, token in self.model.tokenizer.control_ids.items()
            if not isinstance(prompt, str) or spelling in prompt
        }
        return Detokenizer(self.model.tokenizer, visible=shown)

    def _scored(
        self, entries: Sequence[TokenLogprob], most: int | None, offsets: "_TextOffsets | None"
    ) -> list[ScoredToken]:
        """Each token with up to `most` alternatives."""
        contents: dict[int, bytes] = {}
        tokens = []
        for entry in entries:
            packed = entry.alternatives[: None if most is None else most * ALTERNATIVE.size]
            for id_, _ in [(entry.token, 0), *ALTERNATIVE.iter_unpack(packed)]:
                if id_ not in contents:
                    contents[id_] = self.model.tokenizer.token_bytes(id_)
            logprob = max(entry.logprob, LOWEST_LOGPROB)
            token = ScoredToken(
                contents[entry.token], logprob, id=entry.token, packed=packed, contents=contents
            )
            if offsets is not None:
                token.offset = offsets.advance(entry.token)
            tokens.append(token)
        return tokens


class _TextOffsets:
    """Counts where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self._offset = start

    def advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._detokenizer.add(token))
        return start


def _prompt_top_logprobs(request: Request) -> int | None:
    """An echoed prompt has log probabilities whenever the reply has."""
    echoes = isinstance(request.input, Completions) and request.input.echo
    counts = (request.prompt_logprobs, request.logprobs if echoes else None)
    return max((count for count in counts if count is not None), default=None)


def _has_news(delta: Delta) -> bool:
    parts = (delta.text, delta.reasoning, delta.calls, delta.logprobs, delta.finish_reason)
    return any(parts) or delta.prompt_logprobs is not None
