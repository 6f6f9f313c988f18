"""How a back end turns each row of logits into a token.

The records are NumPy structures, which native/runtime/sampler.h mirrors.
"""

import struct
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

ROW_PARAMS = np.dtype(
    [
        ("seed", np.uint64),
        ("position", np.int32),  # with the seed, it alone decides the random draw
        ("given_token", np.int32),  # score this token instead of choosing one; or -1
        ("temperature", np.float32),  # below GREEDY_TEMPERATURE the likeliest token wins
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),  # 0 keeps all
        ("top_logprobs", np.int32),  # -1 computes no log probabilities
        ("adjustments", np.int32),  # how many of the next adjustments are this row's
        ("masked", np.int32),  # whether the next mask is this row's
        ("typical_p", np.float32),  # locally typical sampling (arXiv:2202.00666); 0 keeps all
        # Whisper's rule: where the tokens from this one on are together likelier than any other
        # token, one of them is chosen. 0 switches it off.
        ("first_timestamp", np.int32),
    ],
    align=True,
)
pack_row_params = struct.Struct("=Qiifffiiiifi4x").pack
"""The bytes of one record, which take far less time than NumPy's conversion of a tuple."""

ADJUSTMENT = np.dtype(
    [
        ("token", np.int32),
        ("penalty", np.float32),  # divides a positive logit and multiplies a negative one
        ("bias", np.float32),  # is then added
    ]
)

SCORED_TOKEN = np.dtype([("token", np.int32), ("logprob", np.float32)])

GREEDY_TEMPERATURE = 1e-5

# In place of a token, where a row has none.
INVALID_LOGITS = -1
NOTHING_ALLOWED = -2

Records = NDArray[np.void]

NO_MASKS = np.zeros((0, 0), np.uint32)


@dataclass(frozen=True)
class SamplingMetadata:
    """How to sample each output row of a batch.

    The order is: adjustments, mask, timestamps, temperature, top-k, top-p, min-p, typical-p.
    """

    params: Records
    """[output row] of `ROW_PARAMS`."""
    adjustments: Records
    """What the logits processors ask for, as `ADJUSTMENT` records, row after row."""
    masks: NDArray[np.uint32] = field(default_factory=NO_MASKS.view)
    """[masked row, word]; see `constraint.Mask`."""

    def empty_result(self) -> Records:
        """[row, scored token]: the chosen one, then the row's `top_logprobs` likeliest.

        Log probabilities are the model's own, before any adjustment or filter.
        """
        columns = 1 + max([0, *self.params["top_logprobs"].tolist()])  # Quicker than a reduction.
        return np.zeros((len(self.params), columns), SCORED_TOKEN)
