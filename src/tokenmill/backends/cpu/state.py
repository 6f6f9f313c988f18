"""The memory of one state group's pages; native/kernels/kernels.h has the layouts."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.memory import CACHE_LINE, allocate, round_up
from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.ir.state import HeadMatrices, KeysAndValues, LatestRows, LayerState, StateGroup
from tokenmill.native import _native

_HEAD_PADDING = 16


def _layer_bytes(group: StateGroup, layer: LayerState) -> int:
    match layer:
        case KeysAndValues():
            dim = round_up(layer.head_size, _HEAD_PADDING)
            return layer.heads * 2 * PAGE_TOKENS * (2 * dim if group.format == "f16" else dim + 4)
        case LatestRows():
            return 4 * layer.rows * layer.width
        case HeadMatrices():
            return 4 * layer.heads * layer.key_size * round_up(layer.value_size, _HEAD_PADDING)


def _layer_starts(group: StateGroup) -> list[int]:
    sizes = (round_up(_layer_bytes(group, layer), CACHE_LINE) for layer in group.layers)
    return [0, *accumulate(sizes)]


def page_bytes(group: StateGroup) -> int:
    # An odd number of these units spreads one head's pages over the sets of the processor's cache.
    unit = 1024
    return (round_up(_layer_starts(group)[-1], unit) // unit | 1) * unit


class StatePages:
    """A page is one run of memory, so only the pages in use are ever committed."""

    def __init__(self, group: StateGroup, pages: int) -> None:
        self.format = _native.CacheFormat[group.format]
        self._group = group
        self._starts = _layer_starts(group)
        self._pages = allocate(pages * page_bytes(group)).reshape(pages, -1)

    def layer(self, index: int) -> NDArray[np.uint8]:
        start = self._starts[index]
        return self._pages[:, start : start + _layer_bytes(self._group, self._group.layers[index])]

    def page(self, number: int) -> NDArray[np.uint8]:
        if not 0 <= number < len(self._pages):
            raise ValueError(f"page {number} is outside 0 to {len(self._pages) - 1}")
        page: NDArray[np.uint8] = self._pages[number]
        return page
