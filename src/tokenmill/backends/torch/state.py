"""The pages of one state group. A page is one run of bytes, so that one copy moves it."""

import math
from collections import Counter

import torch

from tokenmill.ir.state import PAGE_TOKENS, BlockKeys, LayerState, RecurrentState, StateGroup

_Piece = tuple[tuple[int, ...], torch.dtype]
_ALIGNMENT = 128


def _pieces(group: StateGroup, layer: LayerState) -> list[_Piece]:
    """Keys and values are [key or value, head, place, size]. With q8, their scales follow.

    Values of another size than the keys are a piece of their own.
    """
    if isinstance(layer, RecurrentState):
        return [(layer.shape, torch.float32)]
    kind = torch.float16 if group.format == "f16" else torch.int8
    if isinstance(layer, BlockKeys):
        keys, scales = ((layer.page_keys, layer.size), kind), ((layer.page_keys, 1), torch.float32)
        return [keys] if group.format == "f16" else [keys, scales]
    pieces: list[_Piece] = [
        ((count, layer.heads, PAGE_TOKENS, size), kind)
        for size, count in Counter(layer.stored_sizes).items()
    ]
    if group.format == "q8":
        pieces.append(((len(layer.stored_sizes), layer.heads, PAGE_TOKENS, 1), torch.float32))
    return pieces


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
