"""The memory of one state group's pages; native/kernels/kernels.h has a head's layout."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.memory import allocate, round_up
from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.ir.plan import StateGroup
from tokenmill.native import _native

_HEAD_PADDING = 16


def _layer_bytes(group: StateGroup) -> int:
    dim = round_up(group.head_size, _HEAD_PADDING)
    head_bytes = 2 * dim if group.format == "f16" else dim + 4
    return group.kv_heads * 2 * PAGE_TOKENS * head_bytes


def page_bytes(group: StateGroup) -> int:
    # An odd number of these units spreads one head's pages over the sets of the processor's cache.
    unit = 1024
    units = round_up(group.layers * _layer_bytes(group), unit) // unit
    return (units | 1) * unit


class KvCache:
    """A page is one run of memory, so only the pages in use are ever committed."""

    def __init__(self, group: StateGroup, pages: int) -> None:
        self.format = _native.CacheFormat[group.format]
        self._layer_bytes = _layer_bytes(group)
        self._pages = allocate(pages * page_bytes(group)).reshape(pages, -1)

    def layer(self, index: int) -> NDArray[np.uint8]:
        return self._pages[:, index * self._layer_bytes : (index + 1) * self._layer_bytes]

    def copy_page(self, source: int, target: int) -> None:
        for page in (source, target):
            if not 0 <= page < len(self._pages):
                raise ValueError(f"page {page} is outside 0 to {len(self._pages) - 1}")
        self._pages[target] = self._pages[source]
