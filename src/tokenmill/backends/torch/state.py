"""The pages of one state group. A page is one run of bytes, so that one copy moves it."""

import math

import torch

from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.ir.state import HeadMatrices, KeysAndValues, LatestRows, LayerState, StateGroup

_Piece = tuple[tuple[int, ...], torch.dtype]
_ALIGNMENT = 128


def _pieces(group: StateGroup, layer: LayerState) -> list[_Piece]:
    """Keys and values are [key or value, head, place, size]. With q8, their scales follow."""
    match layer:
        case KeysAndValues():
            heads = (2, layer.heads, PAGE_TOKENS)
            if group.format == "f16":
                return [((*heads, layer.head_size), torch.float16)]
            return [((*heads, layer.head_size), torch.int8), ((*heads, 1), torch.float32)]
        case LatestRows():
            return [((layer.rows, layer.width), torch.float32)]
        case HeadMatrices():
            return [((layer.heads, layer.key_size, layer.value_size), torch.float32)]


def _size(piece: _Piece) -> int:
    return int(math.prod(piece[0]) * piece[1].itemsize)


def _room(piece: _Piece) -> int:
    return -(-_size(piece) // _ALIGNMENT) * _ALIGNMENT


def page_bytes(group: StateGroup) -> int:
    return sum(_room(piece) for layer in group.layers for piece in _pieces(group, layer))


class StatePages:
    def __init__(self, group: StateGroup, pages: int, device: torch.device) -> None:
        # Nothing reads a place before it is written, and on a CPU untouched pages cost nothing.
        self.pages = torch.empty((pages, page_bytes(group)), dtype=torch.uint8, device=device)
        self.layers: list[list[torch.Tensor]] = []
        start = 0
        for layer in group.layers:
            self.layers.append([])
            for piece in _pieces(group, layer):
                own = self.pages[:, start : start + _size(piece)]
                self.layers[-1].append(own.view(piece[1]).unflatten(1, piece[0]))
                start += _room(piece)
