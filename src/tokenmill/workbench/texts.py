"""Runs passages of a text file through a model, without the engine."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import ConfigError
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import pages_for
from tokenmill.loaders.files import read_text


def read_corpus(path: Path) -> str:
    if not path.is_file():
        raise ConfigError(f"{path} is not a file. Give a file of plain text.")
    text = read_text(path)
    if not text.strip():
        raise ConfigError(f"{path} is empty. Give a file of plain text.")
    return text


def text_batch(plan: ModelPlan, tokens: Sequence[int], start: int, outputs: range) -> Batch:
    """A batch of one sequence from position `start` on. `outputs` are the rows to get logits."""
    if max(tokens) >= plan.vocabulary_size:
        raise ConfigError(f"The text has the token {max(tokens)}, for which the model has no row.")
    end = start + len(tokens)
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.arange(start, end, dtype=np.int32),
        row_starts=np.array([0, len(tokens)], np.int32),
        past_lens=np.array([start], np.int32),
        block_tables=(np.arange(pages_for(end), dtype=np.int32)[None],) * len(plan.state),
        out_rows=np.array(outputs, np.int32),
        copies=np.zeros((0, 3), np.int32),
    )
