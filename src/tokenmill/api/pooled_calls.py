"""The calls that give one vector for each input: embedding, reranking and classifying."""

import base64
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tokenmill.api.call import Call, Whole, check_text_size
from tokenmill.api.encoder_inputs import truncated
from tokenmill.api.loading import LoadedModel
from tokenmill.api.options import parse
from tokenmill.api.pooled_options import (
    ClassifyRequest,
    EmbeddingRequest,
    PooledOptions,
    RerankRequest,
)
from tokenmill.api.pooled_results import (
    Classification,
    Classifications,
    DocumentText,
    Embedding,
    Embeddings,
    InputUsage,
    RankedDocument,
    Ranking,
)
from tokenmill.contracts.batch import F32
from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.contracts.prompt import Passage
from tokenmill.contracts.request import EncodeRequest, Update

Tokens = Sequence[int]


class _PooledCall(Call[Whole, Any]):
    def __init__(self, model: LoadedModel, options: PooledOptions) -> None:
        super().__init__(model, streams=False)
        assert model.plan.pooling is not None
        self._pooling = model.plan.pooling
        self._name = options.get("model") or model.name
        self._truncates = bool(options.get("truncate"))

    def whole(self, updates: Iterable[Update]) -> Whole:
        (update,) = updates
        if update.error is not None:
            raise update.error
        tokens = update.stats.prompt_tokens if update.stats else 0
        usage = InputUsage(prompt_tokens=tokens, total_tokens=tokens)
        return self._result(
            np.concatenate(update.outputs),
            {"id": self.request.id, "model": self._name, "usage": usage},
        )

    @abstractmethod
    def _result(self, rows: F32, envelope: dict[str, Any]) -> Whole: ...

    def _tokenize(self, texts: Sequence[str], param: str) -> list[list[int]]:
        check_text_size(sum(map(len, texts)), param)
        return self.model.tokenizer.encode_all(
            [text.lower() for text in texts] if self._pooling.lowers_case else texts
        )

    def _set_request(
        self, id_prefix: str, inputs: Sequence[Sequence[Tokens]], param: str, skipped: int = 0
    ) -> None:
        """Each input is one text or two. `skipped` rows are left out of the pooling."""
        passages = [
            self._passage(texts, f"{param}[{index}]", skipped) for index, texts in enumerate(inputs)
        ]
        self.request = EncodeRequest(f"{id_prefix}-{uuid.uuid4().hex}", passages)

    def _passage(self, texts: Sequence[Tokens], param: str, skipped: int) -> Passage:
        model, window = self.model, self.model.context_window
        overhead = model.framing.overhead(len(texts))
        if (length := overhead + sum(map(len, texts))) > window:
            if not self._truncates or overhead >= window:
                raise ContextLengthError(
                    length, window, param, remedy=f"Shorten {param}, or set truncate to true."
                )
            texts = truncated(texts, window - overhead)
        tokens, types = model.framing.frame(texts)
        if len(tokens) <= skipped:
            raise BadRequestError(f"{param} has no tokens.", param)
        model.sampling.check_tokens((min(tokens), max(tokens)), param)
        row = skipped
        if self._pooling.mode == "last":
            padding = model.plan.classes and model.plan.classes.padding
            row = next((row for row in reversed(range(len(tokens))) if tokens[row] != padding), 0)
        return Passage(
            "encoder", tokens, range(row, row + 1), types if model.plan.token_types > 1 else None
        )


class EmbeddingCall(_PooledCall[Embeddings]):
    def __init__(self, model: LoadedModel, arguments: Mapping[str, Any]) -> None:
        options = self._options = parse(EmbeddingRequest, arguments)
        model.require("embed")
        super().__init__(model, options)
        width = model.plan.programs["encoder"].result.width
        if (options.get("dimensions") or 0) > width:
            raise BadRequestError(
                f"dimensions may be at most {width} for this model.", "dimensions"
            )
        given = options["input"]
        listed: list[Any] = (
            [given] if isinstance(given, str) or isinstance(given[0], int) else given
        )
        if not isinstance(listed[0], str):
            self._set_request("embd", [[self._own_tokens(tokens)] for tokens in listed], "input")
            return
        prompt, skipped = self._prompt(), 0
        if prompt and self._pooling.skips_prompt:
            skipped = len(model.framing.opening()) + len(self._tokenize([prompt], "input")[0])
        texts = self._tokenize([prompt + text for text in listed], "input")
        self._set_request("embd", [[tokens] for tokens in texts], "input", skipped)

    def _prompt(self) -> str:
        prompts = self._pooling.prompts
        name = self._options.get("prompt_name") or self._pooling.default_prompt
        if name is not None and name not in prompts:
            raise BadRequestError(
                f"prompt_name must be one of the model's: {', '.join(prompts) or 'it has none'}.",
                "prompt_name",
            )
        return "" if name is None else prompts[name]

    def _own_tokens(self, tokens: Tokens) -> Tokens:
        """Only its special tokens show that a list of ids is of this model's vocabulary."""
        if self._options.get("prompt_name"):
            raise BadRequestError("prompt_name needs input to be text.", "prompt_name")
        if (inner := self.model.framing.unframe(tokens)) is None:
            raise BadRequestError(
                "input holds token ids that may be of another vocabulary, since they lack this "
                "model's special tokens. Send text; in LangChain, set "
                "check_embedding_ctx_length=False.",
                "input",
            )
        return inner

    def _result(self, rows: F32, envelope: dict[str, Any]) -> Embeddings:
        rows = rows[:, : self._options.get("dimensions")]
        if self._pooling.normalizes or self._options.get("dimensions"):
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-12))
        rows = rows[:, : self._options.get("dimensions") or self._pooling.dimensions]
        if self._options.get("encoding_format") == "base64":
            vectors = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows]
        else:
            vectors = rows.tolist()
        data = [
            Embedding.model_construct(index=index, embedding=vector)
            for index, vector in enumerate(vectors)
        ]
        return Embeddings(data=data, **envelope)


class RerankCall(_PooledCall[Ranking]):
    def __init__(self, model: LoadedModel, arguments: Mapping[str, Any]) -> None:
        options = self._options = parse(RerankRequest, arguments)
        model.require("classify")
        super().__init__(model, options)
        if (count := model.plan.programs["encoder"].result.width) != 1:
            raise BadRequestError(
                f"This model scores {count} classes, and a reranker has one. Use classify.", "model"
            )
        self._texts = [
            text if isinstance(text, str) else text["text"] for text in options["documents"]
        ]
        (query,) = self._tokenize([options["query"]], "query")
        most = options.get("max_tokens_per_doc")
        self._set_request(
            "rerank",
            [(query, tokens[:most]) for tokens in self._tokenize(self._texts, "documents")],
            "documents",
        )

    def _result(self, rows: F32, envelope: dict[str, Any]) -> Ranking:
        options = self._options
        scores = _scores(rows, "raw" if options.get("raw_scores") else "sigmoid")
        results = [
            RankedDocument(
                index=index,
                relevance_score=scores[index][0],
                document=None
                if options.get("return_documents") is False
                else DocumentText(text=self._texts[index]),
            )
            for index in np.argsort(-rows[:, 0], kind="stable")[: options.get("top_n")].tolist()
        ]
        return Ranking(results=results, **envelope)


class ClassifyCall(_PooledCall[Classifications]):
    def __init__(self, model: LoadedModel, arguments: Mapping[str, Any]) -> None:
        options = self._options = parse(ClassifyRequest, arguments)
        model.require("classify")
        super().__init__(model, options)
        given = [options["input"]] if isinstance(options["input"], str) else options["input"]
        inputs = [(texts,) if isinstance(texts, str) else texts for texts in given]
        tokens = iter(self._tokenize([text for texts in inputs for text in texts], "input"))
        self._set_request("classify", [[next(tokens) for _ in texts] for texts in inputs], "input")

    def _result(self, rows: F32, envelope: dict[str, Any]) -> Classifications:
        classes = self.model.plan.classes
        assert classes is not None
        scores = _scores(rows, "raw" if self._options.get("raw_scores") else classes.scoring)
        data = [
            Classification(
                index=index,
                label=classes.labels[best],
                probs=scores[index],
                num_classes=len(classes.labels),
            )
            for index, best in enumerate(rows.argmax(axis=1).tolist())
        ]
        return Classifications(labels=list(classes.labels), data=data, **envelope)


def _scores(logits: F32, scoring: str) -> list[list[float]]:
    scores = logits.astype(np.float64)
    if scoring == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    elif scoring == "softmax":
        scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    return cast(list[list[float]], scores.tolist())
