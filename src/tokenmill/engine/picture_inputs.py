"""The named inputs of a step with pictures: positions on several axes, and DeepStack's rows.

Both depend only on a sequence's prompt and on a token's place in it. So the scheduler, the cache
and the drafters count places as for text, and a step without pictures has neither input.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenmill.contracts.batch import Batch
from tokenmill.contracts.prompt import Attachment
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.ops.input import DEEPSTACK, POSITION_AXES


class AxisPositions:
    """M-RoPE's time, height and width for each place of a sequence (arXiv:2409.12191).

    Text has one position on all three axes. A picture's rows share their time, and the text after
    it goes on from the picture's largest position.
    """

    def __init__(self, attachments: Sequence[Attachment]) -> None:
        parts, place, position = [], 0, 0
        for attachment in attachments:
            assert attachment.grid is not None
            text = np.arange(position, position + attachment.start - place)
            position += len(text)
            picture = np.indices((1, *attachment.grid)).reshape(3, -1).T
            parts += [text[:, None].repeat(3, axis=1), position + picture]
            place, position = attachment.stop, position + max(attachment.grid)
        self._table = np.concatenate([*parts, [[position] * 3]], dtype=np.int32)
        """Up to the first place after the last picture."""

    def at(self, places: I32) -> I32:
        """From [tokens] to [tokens, 3]."""
        within = np.minimum(places, len(self._table) - 1)
        positions: I32 = self._table[within] + (places - within)[:, None]
        return positions


def with_axis_positions(batch: Batch, sequences: Sequence[AxisPositions | None]) -> Batch:
    """`sequences` has an entry for each of the batch's, which is None for plain text."""
    if not any(sequences):
        return batch
    positions = batch.positions[:, None].repeat(3, axis=1)
    for own, start, stop in zip(sequences, batch.row_starts, batch.row_starts[1:], strict=False):
        if own is not None:
            positions[start:stop] = own.at(batch.positions[start:stop])
    return replace(batch, inputs={**batch.inputs, POSITION_AXES: positions})


def with_deepstack(batch: Batch, width: int) -> Batch:
    """Moves the features' last `width` columns to an input that has zeros for text."""
    if not width or batch.features is None:
        return batch
    deepstack: F32 = np.zeros((len(batch.tokens), width), np.float32)
    deepstack[batch.tokens < 0] = batch.features[:, -width:]
    features = np.ascontiguousarray(batch.features[:, :-width])
    return replace(batch, features=features, inputs={**batch.inputs, DEEPSTACK: deepstack})
