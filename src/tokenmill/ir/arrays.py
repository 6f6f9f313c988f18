"""The NumPy arrays that go into a program and come out of it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

I32 = NDArray[np.int32]
F32 = NDArray[np.float32]


def indices(values: Sequence[int]) -> I32:
    return np.array(values, np.int32)
