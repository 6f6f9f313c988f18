"""The `PreparedRequest`s that give rows of numbers: for each input, or for each of its tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.errors import BadRequestError, ContextLengthError, FieldPath
from tokenmill.contracts.limits import MAX_TOKEN_NUMBERS
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.contracts.request import EncodeRequest, EngineRequest, Update
from tokenmill.frontend.encoder_inputs import truncated
from tokenmill.frontend.events import Event, Scores, TokenRows, Vectors
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.request import (
    ClassifyRequest,
    EmbedRequest,
    PoolingRequest,
    RerankRequest,
    TokensRequest,
)
from tokenmill.frontend.request_cost import check_token_total
from tokenmill.frontend.validation import check_text_size
from tokenmill.ir.arrays import F32
from tokenmill.text.long_texts import Span
from tokenmill.text.tokenizer import SpelledText

Tokens = Sequence[int]

_SHORTEN = "Shorten it, or set truncate to true."


class _Pooling(ABC):
    def __init__(self, model: LoadedModel, request: PoolingRequest) -> None:
        assert model.plan.pooling is not None
        self.model = model
        self._pooling = model.plan.pooling
        self._id = request.id
        self._priority = request.priority
        self._truncates = request.truncate
        self._window = model.window_within(request.context_window)
        self.truncated_tokens = 0

    def events(self, update: Update) -> list[list[Event]]:
        if update.error is not None:
            raise update.error
        return [[self._result(np.concatenate(update.outputs))]]

    @abstractmethod
    def _result(self, rows: F32) -> Vectors | Scores | TokenRows:
        """`rows` is the encoder's output: [output rows of all inputs, width]."""

    def _tokenize(self, texts: Sequence[str], field: str) -> Iterator[list[int]]:
        """Lazy, so that an overlong text fails before the rest is tokenized."""
        check_text_size(sum(map(len, texts)), field)
        return self.model.tokenizer.encode_all(self._cased(texts))

    def _refuse_huge(self, texts: Iterable[str], field: str) -> None:
        if not self._truncates:
            for index, text in enumerate(texts):
                self.model.tokenizer.refuse_huge(text, self._window, (field, index), _SHORTEN)

    def _spell(self, text: str) -> SpelledText:
        """Tokenize, with character offsets only for the tokens within the context window."""
        return self.model.tokenizer.spell(text, self._window + 1)

    def _cased(self, texts: Sequence[str]) -> Sequence[str]:
        return [text.lower() for text in texts] if self._pooling.lowers_case else texts

    def _instruction(self, name: str | None) -> str:
        """What sentence-transformers calls a prompt: the text that goes ahead of each input."""
        prompts = self._pooling.prompts
        name = name or self._pooling.default_prompt
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "it has none"
            raise BadRequestError.at("prompt_name", f" must be one of the model's: {known}.")
        return "" if name is None else prompts[name]

    def _set_inputs(self, inputs: Iterable[Sequence[Tokens]], field: str, skipped: int = 0) -> None:
        """Each input is one text or two. The first `skipped` rows are left out of the pooling."""
        each = (self._encoder_input(one, (field, i), skipped) for i, one in enumerate(inputs))
        self._submit(each, field)

    def _submit(self, each: Iterable[EncoderInput], field: str) -> None:
        encoder_inputs, self.prompt_tokens = [], 0
        for encoder_input in each:
            encoder_inputs.append(encoder_input)
            self.prompt_tokens += len(encoder_input.tokens)
            check_token_total(self.prompt_tokens, field)
        self.engine_request: EngineRequest | EncodeRequest = EncodeRequest(
            self._id, encoder_inputs, self._priority
        )

    def _too_long(
        self, length: int, texts: Sequence[Tokens], path: FieldPath
    ) -> ContextLengthError:
        return ContextLengthError(length, self._window, path, remedy=_SHORTEN)

    def _encoder_input(
        self, texts: Sequence[Tokens], path: FieldPath, skipped: int
    ) -> EncoderInput:
        model, window = self.model, self._window
        overhead = model.framing.overhead(len(texts))
        if (length := overhead + sum(map(len, texts))) > window:
            if not self._truncates or overhead >= window:
                raise self._too_long(length, texts, path)
            texts = truncated(texts, window - overhead)
            self.truncated_tokens += length - window
        tokens, types = model.framing.frame(texts)
        if len(tokens) <= skipped:
            raise BadRequestError.at(path, " has no tokens.")
        model.sampling.check_tokens((min(tokens), max(tokens)), path)
        row = skipped
        if self._pooling.mode == "last":
            padding = model.plan.classes and model.plan.classes.padding
            row = next((row for row in reversed(range(len(tokens))) if tokens[row] != padding), 0)
        return EncoderInput(
            "encoder", tokens, range(row, row + 1), types if model.plan.token_types > 1 else None
        )


class Embedding(_Pooling):
    def __init__(self, model: LoadedModel, request: EmbedRequest) -> None:
        model.require("embed")
        super().__init__(model, request)
        self._request = request
        width = model.plan.programs["encoder"].result.width
        if (request.dimensions or 0) > width:
            raise BadRequestError.at("dimensions", f" may be at most {width} for this model.")
        if token_lists := [given for given in request.input if not isinstance(given, str)]:
            self._set_inputs([[self._unframed(tokens)] for tokens in token_lists], "input")
            return
        prompt, skipped = self._instruction(request.prompt_name), 0
        if prompt and self._pooling.skips_prompt:
            skipped = len(model.framing.opening()) + len(next(self._tokenize([prompt], "input")))
        texts = self._tokenize([f"{prompt}{text}" for text in request.input], "input")
        self._refuse_huge(map(str, request.input), "input")
        self._set_inputs(([tokens] for tokens in texts), "input", skipped)

    def _unframed(self, tokens: Tokens) -> Tokens:
        """Only its special tokens show that a list of ids is of this model's vocabulary."""
        if self._request.prompt_name:
            raise BadRequestError.at("prompt_name", " needs input to be text.")
        if (inner := self.model.framing.unframe(tokens)) is None:
            raise BadRequestError.at(
                "input",
                " holds token ids that may be of another vocabulary, since they lack this "
                "model's special tokens. Send text; in LangChain, set "
                "check_embedding_ctx_length=False.",
            )
        return inner

    def _result(self, rows: F32) -> Vectors:
        dimensions = self._request.dimensions
        rows = rows[:, :dimensions]
        if (self._pooling.normalizes or dimensions) and not self._request.raw_vectors:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-12))
        return Vectors(rows[:, : dimensions or self._pooling.dimensions], self.prompt_tokens)


class Reranking(_Pooling):
    def __init__(self, model: LoadedModel, request: RerankRequest) -> None:
        model.require("classify")
        super().__init__(model, request)
        if (count := model.plan.programs["encoder"].result.width) != 1:
            raise BadRequestError(
                f"This model scores {count} classes, and a reranker has one. Use classify.", "model"
            )
        self._scoring = "raw" if request.raw_scores else "sigmoid"
        if not self._truncates:
            model.tokenizer.refuse_huge(request.query, self._window, "query", _SHORTEN)
        if request.max_tokens_per_doc is None:
            self._refuse_huge(request.documents, "documents")
        if self._pooling.is_prompted:
            self._prompt_pairs(request)
            return
        (query,) = self._tokenize([request.query], "query")
        documents = self._tokenize(request.documents, "documents")
        pairs = ((query, self._first(tokens, request.max_tokens_per_doc)) for tokens in documents)
        self._set_inputs(pairs, "documents")

    def _too_long(
        self, length: int, texts: Sequence[Tokens], path: FieldPath
    ) -> ContextLengthError:
        """The longer text of the pair is to blame."""
        query, document = texts
        if len(query) <= len(document):
            return super()._too_long(length, texts, path)
        error = super()._too_long(length, texts, ("query",))
        error.explain("The count includes ", path, ".")
        return error

    def _first(self, tokens: Tokens, count: int | None) -> Tokens:
        kept = tokens[:count]
        self.truncated_tokens += len(tokens) - len(kept)
        return kept

    def _prompt_pairs(self, request: RerankRequest) -> None:
        """A decoder reads each pair in its template, and is scored on its answer's first token."""
        check_text_size(len(request.query) + sum(map(len, request.documents)), "documents")
        query, most = self._spell(request.query), request.max_tokens_per_doc
        documents = (self._cut(self._spell(text), most) for text in request.documents)
        each = (self._prompted(query, document, index) for index, document in enumerate(documents))
        self._submit(each, "documents")

    def _cut(self, text: SpelledText, count: int | None) -> SpelledText:
        if count is not None and count < len(text.tokens):
            count = min(count, self._window)
        kept = text.cut(count)
        self.truncated_tokens += len(text.tokens) - len(kept.tokens)
        return kept

    def _prompted(self, query: SpelledText, document: SpelledText, index: int) -> EncoderInput:
        model, window, path = self.model, self._window, ("documents", index)
        instruction = self._instruction(None)
        if self._truncates:  # Otherwise a long query would be tokenized whole for each document.
            query, document = self._cut(query, window), self._cut(document, window)
        tokens = model.chat_template.encode_pair(query.text, document.text, instruction)
        # Only the texts are cut. Their tokens may merge with the template's, so that can repeat.
        while len(tokens) > window:
            room = len(query.tokens) + len(document.tokens) - (len(tokens) - window)
            if not self._truncates or room <= 0:
                raise self._too_long(len(tokens), (query.tokens, document.tokens), path)
            kept = truncated([query.tokens, document.tokens], room)
            query, document = self._cut(query, len(kept[0])), self._cut(document, len(kept[1]))
            tokens = model.chat_template.encode_pair(query.text, document.text, instruction)
        model.sampling.check_tokens((min(tokens), max(tokens)), path)
        return EncoderInput("encoder", tokens, range(len(tokens) - 1, len(tokens)))

    def _result(self, rows: F32) -> Scores:
        return Scores(rows, _scores(rows, self._scoring), [], self.prompt_tokens)


class Classification(_Pooling):
    def __init__(self, model: LoadedModel, request: ClassifyRequest) -> None:
        model.require("classify")
        super().__init__(model, request)
        if self._pooling.is_prompted:
            raise BadRequestError("This model scores a query's documents. Use rerank.", "model")
        assert model.plan.classes is not None
        self._labels = list(model.plan.classes.labels)
        self._scoring = "raw" if request.raw_scores else model.plan.classes.scoring
        inputs = [(texts,) if isinstance(texts, str) else texts for texts in request.input]
        tokens = self._tokenize([text for texts in inputs for text in texts], "input")
        self._refuse_huge((max(texts, key=len) for texts in inputs), "input")
        self._set_inputs(([next(tokens) for _ in texts] for texts in inputs), "input")

    def _result(self, rows: F32) -> Scores:
        return Scores(rows, _scores(rows, self._scoring), self._labels, self.prompt_tokens)


class TokenEncoding(_Pooling):
    """A row for each token: an embedding model's vector, or a token classifier's scores."""

    def __init__(self, model: LoadedModel, request: TokensRequest) -> None:
        model.require("embed", "tag")
        super().__init__(model, request)
        classes = model.plan.classes
        self._labels = list(classes.labels) if classes else []
        self._scoring = "raw" if classes is None or request.raw_scores else classes.scoring
        prompt = self._instruction(request.prompt_name)
        check_text_size(sum(len(prompt) + len(text) for text in request.input), "input")
        self._refuse_huge(request.input, "input")
        width, numbers = model.plan.programs["encoder"].result.width, 0
        inputs = []
        self._spans: list[list[Span | None]] = []
        for index, given in enumerate(self._cased([prompt + text for text in request.input])):
            text = self._spell(given)
            one = self._encoder_input([text.tokens], ("input", index), 0)
            if (numbers := numbers + len(one.tokens) * width) > MAX_TOKEN_NUMBERS:
                problem = f" would give at least {numbers} numbers, and the limit is "
                remedy = "Send fewer texts in one request."
                raise BadRequestError.at("input", f"{problem}{MAX_TOKEN_NUMBERS}. {remedy}")
            inputs.append(replace(one, out_rows=range(len(one.tokens))))
            self._spans.append(self._framed_spans(text, len(one.tokens), len(prompt)))
        self._submit(inputs, "input")
        self._tokens = [list(one.tokens) for one in inputs]

    def _framed_spans(self, text: SpelledText, length: int, prompt: int) -> list[Span | None]:
        """Special tokens have no span, and neither have those of the first `prompt` characters."""
        framing = self.model.framing
        spans: list[Span | None] = [None] * len(framing.opening())
        for start, end in text.spans[: length - framing.overhead(1)].tolist():
            spans.append((max(0, start - prompt), end - prompt) if end > prompt else None)
        return spans + [None] * (length - len(spans))

    def _result(self, rows: F32) -> TokenRows:
        if self._scoring != "raw":
            rows = _scores(rows, self._scoring).astype(np.float32)
        each = np.split(rows, np.cumsum([len(tokens) for tokens in self._tokens])[:-1])
        return TokenRows(each, self._tokens, self._spans, self._labels, self.prompt_tokens)


def _scores(logits: F32, scoring: str) -> NDArray[np.float64]:
    scores = logits.astype(np.float64)
    if scoring == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    elif scoring == "softmax":
        scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    return scores
