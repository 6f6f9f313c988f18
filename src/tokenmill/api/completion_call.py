"""A plain text completion."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from tokenmill.api import limits
from tokenmill.api.call import check_text_size
from tokenmill.api.generation_call import GenerationCall
from tokenmill.api.loading import LoadedModel
from tokenmill.api.options import CompletionRequest, Prompt, parse
from tokenmill.api.reply_forms import completion_form
from tokenmill.api.results import Completion, CompletionChoice, CompletionLogprobs, Usage
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.request import Delta, TokenLogprob
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.tokenizer import repair


class CompletionCall(GenerationCall[Completion, Completion]):
    def __init__(self, model: LoadedModel, arguments: Mapping[str, Any]) -> None:
        options = parse(CompletionRequest, arguments)
        model = model.named(options.get("model"))
        model.require("generate", "answer")
        super().__init__(model, options, bool(options.get("stream")))
        self._echo = bool(options.get("echo"))
        if options.get("suffix"):
            raise BadRequestError(
                "suffix is not supported: tokenmill cannot fill in the middle of a text.", "suffix"
            )
        self._given = _listed(options["prompt"])
        if len(self._given) * self.n > limits.MAX_SEQUENCES:
            raise BadRequestError(
                f"The number of prompts times n may be at most {limits.MAX_SEQUENCES}.", "prompt"
            )
        check_text_size(sum(map(len, self._given)), "prompt")

        top_logprobs = options.get("logprobs")
        wishes = (options.get("prompt_logprobs"), top_logprobs if self._echo else None)
        prompt_top_logprobs = max((wish for wish in wishes if wish is not None), default=None)
        self.sampling = model.sampling.resolve(
            options, options.get("max_tokens"), top_logprobs, prompt_top_logprobs
        )
        self._keeps_leading_space = True
        self._offsets: dict[int, _TextOffsets] = {}
        if model.plan.task == "answer":
            self._ask_last_line()
            return
        self._prompts = [self._tokens(prompt) for prompt in self._given]
        prompts = [self._prompt_of(tokens, "prompt") for tokens in self._prompts]
        self._check_prompts("prompt", prompts)
        form = completion_form(model, options)
        # A reply to a source is a text of its own.
        if model.plan.source is not None and form.grammar is None:
            form = replace(form, keeps_leading_space=False)
        self._keeps_leading_space = form.keeps_leading_space
        self._set_request("cmpl", prompts, form)

    def _ask_last_line(self) -> None:
        if len(self._given) != 1 or not isinstance(self._given[0], str):
            raise BadRequestError(
                "prompt must be one text for a model that answers questions.", "prompt"
            )
        context, _, question = self._given[0].rstrip().rpartition("\n")
        self._ask("cmpl", context, question, "prompt")

    def _tokens(self, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        self.model.tokenizer.refuse_huge(prompt, self.model.context_window, "prompt")
        return self.model.tokenizer.encode(prompt)

    def _chunk(self, deltas: Sequence[Delta], usage: Usage | None) -> Completion:
        choices = [self._choice(delta) for delta in deltas]
        return Completion(choices=choices, **self._envelope(usage))

    def _whole(self, deltas: Sequence[Delta], usage: Usage | None) -> Completion:
        return self._chunk(deltas, usage)

    def _choice(self, delta: Delta) -> CompletionChoice:
        text = delta.text
        logprobs = None
        if self.sampling.top_logprobs is not None:
            logprobs = CompletionLogprobs(
                tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[]
            )
        if delta.index not in self._offsets:
            echoed = self._start_choice(delta, logprobs) if self._echo else ""
            detokenizer = Detokenizer(
                self.model.tokenizer, continues_text=self._keeps_leading_space
            )
            self._offsets[delta.index] = _TextOffsets(detokenizer, len(echoed))
            text = echoed + text
        if logprobs is not None:
            for entry in delta.logprobs:
                self._add_logprob(logprobs, entry, self._offsets[delta.index])
        return CompletionChoice(text=text, logprobs=logprobs, **self._choice_fields(delta))

    def _start_choice(self, delta: Delta, logprobs: CompletionLogprobs | None) -> str:
        """Return the prompt's text, and list its tokens in `logprobs`."""
        given = self._given[delta.index // self.n]
        tokens = self._prompts[delta.index // self.n]
        tokenizer = self.model.tokenizer
        shown = {
            token
            for spelling, token in tokenizer.control_ids.items()
            if not isinstance(given, str) or spelling in given
        }
        if logprobs is not None and delta.prompt_logprobs is not None:
            offsets = _TextOffsets(Detokenizer(tokenizer, visible=shown), 0)
            for entry in (TokenLogprob(tokens[0], 0.0, ()), *delta.prompt_logprobs):
                self._add_logprob(logprobs, entry, offsets)
            logprobs.token_logprobs[0] = logprobs.top_logprobs[0] = None
        if isinstance(given, str):
            return repair(given)
        detokenizer = Detokenizer(tokenizer, visible=shown)
        return "".join(map(detokenizer.add, tokens)) + detokenizer.finish()

    def _add_logprob(
        self, logprobs: CompletionLogprobs, entry: TokenLogprob, offsets: "_TextOffsets"
    ) -> None:
        scored = self._token_logprob(entry, self.sampling.top_logprobs)
        alternatives: dict[str, float] = {}
        for other in (*scored.top_logprobs, scored):
            alternatives.setdefault(other.token, other.logprob)
        logprobs.tokens.append(scored.token)
        logprobs.token_logprobs.append(scored.logprob)
        logprobs.top_logprobs.append(alternatives)
        logprobs.text_offset.append(offsets.advance(entry.token))


class _TextOffsets:
    """Where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self._offset = start

    def advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._detokenizer.add(token))
        return start


def _listed(prompt: Prompt) -> Sequence[str | list[int]]:
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [cast(str | list[int], prompt)]
    return cast(Sequence[str | list[int]], prompt)
