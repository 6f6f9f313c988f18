"""The memory of one state group's pages; native/kernels/kernels.h has a head's layout."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.memory import allocate, round_up
from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.ir.plan import StateGroup

_HEAD_PADDING = 16


def _layer_values(group: StateGroup) -> int:
    return group.kv_heads * 2 * PAGE_TOKENS * round_up(group.head_size, _HEAD_PADDING)


def page_bytes(group: StateGroup) -> int:
    # An odd number of these units spreads one head's pages over the sets of the processor's cache.
    unit = 1024
    units = round_up(2 * group.layers * _layer_values(group), unit) // unit
    return (units | 1) * unit


class KvCache:
    """A page is one run of memory, so only the pages in use are ever committed."""

    def __init__(self, group: StateGroup, pages: int) -> None:
        self._layer_values = _layer_values(group)
        self._pages = allocate(pages * page_bytes(group)).view(np.uint16).reshape(pages, -1)

    def layer(self, index: int) -> NDArray[np.uint16]:
        return self._pages[:, index * self._layer_values : (index + 1) * self._layer_values]

    def copy_page(self, source: int, target: int) -> None:
        for page in (source, target):
            if not 0 <= page < len(self._pages):
                raise ValueError(f"page {page} is outside 0 to {len(self._pages) - 1}")
        self._pages[target] = self._pages[source]
