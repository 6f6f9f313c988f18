"""Perplexity, and how far one model's predictions are from another's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.backend import Backend, Capacity
from tokenmill.contracts.errors import ConfigError, GenerationError, ModelLoadError
from tokenmill.ir.arrays import F32
from tokenmill.ir.state import pages_for
from tokenmill.loading.opened import OpenedModel
from tokenmill.system.progress import progress_bar, readable_size
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.workbench.texts import text_batch

_CHUNK_TOKENS = 128


@dataclass(frozen=True)
class Evaluation:
    windows: int
    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None
    """The mean over the tokens, from the reference, in nats."""
    kl_standard_error: float | None = None
    top_token_agreement: float | None = None


class _Scorer:
    def __init__(self, model: OpenedModel, backend: Backend, context: int, tokens: int) -> None:
        """Rows past the first `tokens` only pad the vocabulary."""
        self._tokens = tokens
        plan = self._plan = model.plan
        self._path = model.path
        if plan.task != "generate" or plan.source is not None:
            raise ConfigError(f"{model.path} does not continue a text, so it has no perplexity.")
        if context > plan.context_window:
            raise ConfigError(
                f"--context is {context}, but the window of {model.path} is {plan.context_window}."
            )
        capacity = Capacity(_CHUNK_TOKENS, _CHUNK_TOKENS, (pages_for(context),) * len(plan.state))
        footprint = backend.footprint(plan, model.weights, capacity)
        needed = footprint.total(capacity.pages)
        if needed > (available := backend.available_memory()):
            raise ModelLoadError(
                f"{model.path} needs {readable_size(needed)}, and only "
                f"{readable_size(available)} of memory are free. With --against, both models must "
                "fit at once."
            )
        self._executor = backend.load(plan, model.weights, capacity)

    def predictions(self, tokens: Sequence[int], first: int) -> Iterator[NDArray[np.float64]]:
        """The log probabilities of what follows each token from `first` on."""
        for start in range(0, len(tokens), _CHUNK_TOKENS):
            chunk = tokens[start : start + _CHUNK_TOKENS]
            outputs = range(max(0, first - start), len(chunk))
            logits = self._executor.forward(text_batch(self._plan, chunk, start, outputs))
            yield from map(self._log_softmax, logits[:, : self._tokens])

    def _log_softmax(self, logits: F32) -> NDArray[np.float64]:
        if not np.isfinite(logits).all():
            raise GenerationError(f"{self._path} gives logits that are not finite.")
        shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
        return shifted - math.log(np.exp(shifted).sum())


def evaluate(
    models: Sequence[OpenedModel],
    text: str,
    backend: Backend,
    context: int,
    most_windows: int | None,
) -> Evaluation:
    """`models` is the one to measure, and then perhaps its reference."""
    windows = _windows(models, text, context)[:most_windows]
    shared_rows = min(model.plan.vocabulary_size for model in models)
    scorers = [_Scorer(model, backend, context, shared_rows) for model in models]
    losses, divergences, agreements = [], [], []
    with progress_bar("Evaluating", len(windows), "window") as bar:
        for window in windows:
            # As llama-perplexity does, score the second half, which has context enough.
            first = min(len(window) // 2, len(window) - 2)
            predictions = [scorer.predictions(window[:-1], first) for scorer in scorers]
            for token, *rows in zip(window[first + 1 :], *predictions, strict=True):
                losses.append([-row[token] for row in rows])
                own, reference = rows[0], rows[-1]
                divergences.append((np.exp(reference) * (reference - own)).sum())
                agreements.append(own.argmax() == reference.argmax())
            bar.update()

    perplexities = np.exp(np.mean(losses, axis=0)).tolist()
    if len(models) == 1:
        return Evaluation(len(windows), len(losses), perplexities[0])
    return Evaluation(
        windows=len(windows),
        tokens=len(losses),
        perplexity=perplexities[0],
        reference_perplexity=perplexities[1],
        kl_divergence=float(np.mean(divergences)),
        kl_standard_error=float(np.std(divergences)) / math.sqrt(len(divergences)),
        top_token_agreement=float(np.mean(agreements)),
    )


def _windows(models: Sequence[OpenedModel], text: str, context: int) -> list[list[int]]:
    """Cuts the text into windows of tokens, each after the reference's BOS if it has one."""
    tokenizers = [Tokenizer(model.checkpoint.vocabulary.tokenizer) for model in models]
    # A GGUF file may cut text otherwise than its source, so all get the reference's tokens.
    tokens = tokenizers[-1].encode(text, add_special_tokens=False)
    sizes = {
        min(model.plan.vocabulary_size, tokenizer.backend.get_vocab_size())
        for model, tokenizer in zip(models, tokenizers, strict=True)
    }
    used = sorted(set(tokens))
    if len(sizes) > 1 or len({tuple(map(own.token_bytes, used)) for own in tokenizers}) > 1:
        raise ConfigError(
            f"{models[0].path} and {models[-1].path} have different vocabularies, "
            "so their predictions cannot be compared."
        )
    framed = tokenizers[-1].encode("a")
    opening = framed[: framed.index(tokenizers[-1].anchor[0])]
    length = context - len(opening)
    windows = [opening + tokens[start : start + length] for start in range(0, len(tokens), length)]
    if not windows or len(windows[0]) < 2:
        raise ConfigError("The text has only one token, so there is nothing to predict.")
    return [window for window in windows if len(window) > 1]
