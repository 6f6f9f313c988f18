"""Measures an importance matrix: the mean square of each input of each matrix on a text."""

from collections.abc import Iterator

import numpy as np

from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.ir.arrays import F32
from tokenmill.ir.state import pages_for
from tokenmill.loading.opened import OpenedModel
from tokenmill.system.progress import progress_bar
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.workbench.texts import text_batch

MOST_PASSAGES = 32
PASSAGE_TOKENS = 512
_TOKEN_CHARACTERS = 4
# Logits are a vocabulary wide, so only some rows reach the output head.
_OUTPUT_STRIDE = 8
# An input that this text never uses may matter in another.
_LEAST_IMPORTANCE = 0.001


def calibrate(model: OpenedModel, text: str, backend: CpuBackend) -> dict[str, F32]:
    """The importance of each matrix's inputs, [inputs], by its name.

    The model runs already quantized, so that this needs no more memory than serving it.
    """
    plan = model.plan
    if plan.task != "generate" or plan.source is not None:
        raise ConfigError(
            f"--calibration needs a decoder that generates text, which {model.path} is not."
        )
    length = min(PASSAGE_TOKENS, plan.context_window)
    passages = list(_passages(Tokenizer(model.checkpoint.vocabulary.tokenizer), text, length))
    pages = (pages_for(length),) * len(plan.state)
    capacity = Capacity(length, -(-length // _OUTPUT_STRIDE), pages)
    model.weights.importance = {}  # Keeps these temporary weights out of the packed cache.
    executor = backend.load(plan, model.weights, capacity)
    sums: dict[str, F32] = {}

    def observe(name: str, inputs: F32) -> None:
        sums[name] = sums.get(name, 0) + np.einsum("ij,ij->j", inputs, inputs)

    with progress_bar("Calibrating", len(passages), "passage") as bar:
        for tokens in passages:
            outputs = range((len(tokens) - 1) % _OUTPUT_STRIDE, len(tokens), _OUTPUT_STRIDE)
            executor.watch(text_batch(plan, tokens, 0, outputs), observe)
            bar.update()
    if not all(np.isfinite(total).all() for total in sums.values()):
        raise ModelLoadError(f"{model.path} gives values that are not finite. It may be damaged.")
    return {name: _importance(total) for name, total in sums.items()}


def _importance(squares: F32) -> F32:
    relative: F32 = squares / max(float(squares.mean()), 1e-30) + _LEAST_IMPORTANCE
    return relative


def _passages(tokenizer: Tokenizer, text: str, length: int) -> Iterator[list[int]]:
    """Samples of up to `length` tokens, spread evenly over the text."""
    count = min(MOST_PASSAGES, -(-len(text) // (length * _TOKEN_CHARACTERS)))
    share = -(-len(text) // count)
    for start in range(0, len(text), share):
        passage = text[start : start + min(share, 2 * length * _TOKEN_CHARACTERS)]
        if tokens := tokenizer.encode(passage)[:length]:
            yield tokens
