"""A model's weights on the device, in the layouts of `gpu_layout`.

Only the bytes of a block of nibbles lie otherwise: byte j is followed by byte j + 32, so that the
16-bit word j holds the columns j, j + 64, j + 32 and j + 96. `kernels/decoding.py` says why.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from tokenmill.backends.gpu_layout import BLOCK, Coding, Layout
from tokenmill.backends.torch.target import Target
from tokenmill.contracts.backend import WeightPart, WeightSource
from tokenmill.ir.weights import WeightSpec, unstacked
from tokenmill.system.progress import progress_bar

FLOAT_TYPES: dict[Coding, torch.dtype] = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
}
# Bounds the memory that a plain product needs for weights that it must first convert.
_SLAB_VALUES = 1 << 22

Adapters = tuple[tuple[str, str] | None, ...]


@dataclass(frozen=True)
class DeviceMatrix:
    layout: Layout
    arrays: Mapping[str, torch.Tensor]
    order: torch.Tensor | None
    input_type: torch.dtype
    levels: torch.Tensor

    @property
    def rows(self) -> int:
        return int(self.arrays["codes"].shape[-2])

    @property
    def is_native(self) -> bool:
        """Whether torch multiplies it as it lies."""
        return not self.layout.group and FLOAT_TYPES.get(self.layout.coding) == self.input_type

    def values(self, rows: torch.Tensor | slice) -> torch.Tensor:
        layout, codes = self.layout, self.arrays["codes"][rows]
        values = _decoded(codes, layout.coding)[:, : layout.columns]
        if not layout.group:
            return values
        if layout.levels:
            values = self.levels[values.int()]

        def spread(name: str) -> torch.Tensor:
            own = self.arrays[name][rows].float()
            return own.repeat_interleave(min(layout.group, layout.columns), 1)[:, : layout.columns]

        values = (values.float() - layout.middle) * spread("scales")
        return values + spread("offsets") if layout.has_offsets else values

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """`x` is in the order of the columns."""
        x = x.to(self.input_type)
        step = self.rows if self.is_native else max(1, _SLAB_VALUES // self.layout.columns)
        slabs = (self.values(slice(start, start + step)) for start in range(0, self.rows, step))
        return joined([x @ slab.to(x.dtype).T for slab in slabs])


@dataclass(frozen=True)
class DeviceStack:
    members: Sequence[Sequence[DeviceMatrix]]
    """Each member's parts."""
    contiguous: DeviceMatrix | None
    """All members along a new first axis, for a kernel, if they have one layout."""


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([part.float() for part in parts], dim=1)


def dequantized(parts: Sequence[DeviceMatrix]) -> torch.Tensor:
    """The whole matrix, with its columns in the order of the inputs."""
    pieces = []
    for part in parts:
        values = part.values(slice(None)).to(parts[0].input_type)
        pieces.append(values if part.order is None else values[:, part.order.argsort()])
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _decoded(codes: torch.Tensor, coding: str) -> torch.Tensor:
    """8-bit floats go through half floats, which every device has."""
    if coding in FLOAT_TYPES:
        return codes.view(FLOAT_TYPES[coding])
    if coding == "u8":
        return codes
    if coding == "u4":
        blocks = codes.unflatten(1, (codes.shape[1] * 2 // BLOCK, BLOCK // 4, 2)).mT
        return torch.cat([blocks & 15, blocks >> 4], dim=2).flatten(1)
    bits = codes.to(torch.int16)
    if coding == "e5m2":
        return (bits << 8).view(torch.float16)
    return ((bits & 127) << 7 | (bits & 128) << 8).view(torch.float16) * 256


def _fill(matrix: DeviceMatrix, values: torch.Tensor) -> None:
    matrix.arrays["codes"].view(matrix.input_type)[:, : values.shape[1]] = values


class DeviceWeights:
    def __init__(
        self,
        specs: Mapping[str, WeightSpec],
        source: WeightSource,
        target: Target,
        is_blank: bool = False,
    ) -> None:
        """Blank weights are zeros, of which all of one shape share their memory."""
        self._target = target
        self._blanks: dict[object, DeviceMatrix] | None = {} if is_blank else None
        self.vectors: dict[str, torch.Tensor] = {}
        self.matrices: dict[str, list[DeviceMatrix]] = {}
        self.stacks: dict[str, DeviceStack] = {}
        self._expanded: dict[str, DeviceMatrix] = {}
        self._adapters: dict[Adapters, tuple[DeviceMatrix, DeviceMatrix]] = {}
        with progress_bar("Loading weights", len(specs), "tensor", shown=not is_blank) as progress:
            for name, spec in specs.items():
                if spec.columns is None:
                    vectors = [
                        np.zeros(spec.rows, np.float32) if is_blank else source.vector(member)
                        for member in unstacked({name: spec})
                    ]
                    values = np.stack(vectors) if spec.members else vectors[0]
                    self.vectors[name] = target.upload(values)
                elif spec.members is None:
                    self.matrices[name] = self._parts(source, name, spec.columns)
                else:
                    names = (spec.member(index)[0] for index in range(spec.members))
                    members = [self._parts(source, own, spec.columns) for own in names]
                    self.stacks[name] = self._stack(members)
                progress.update()

    def expanded(self, name: str) -> DeviceMatrix:
        """A matrix in floats and in one part, for a kernel that cannot take it as it is stored."""
        if name not in self._expanded:
            values = dequantized(self.matrices[name])
            self._expanded[name] = self._blank_floats(*values.shape)
            _fill(self._expanded[name], values)
        return self._expanded[name]

    def adapter_stacks(self, adapters: Adapters) -> tuple[DeviceMatrix, DeviceMatrix]:
        """The down and the up matrices of a `LoRA`, with zeros up to the highest rank.

        The first call makes them, and puts their members in place of the single matrices.
        """
        if adapters not in self._adapters:
            stacks = []
            for side in range(2):
                names = {index: pair[side] for index, pair in enumerate(adapters) if pair}
                members = {index: dequantized(self.matrices[name]) for index, name in names.items()}
                shape = np.max([member.shape for member in members.values()], axis=0).tolist()
                stack = self._blank_floats(len(adapters), *shape)
                for index, values in members.items():
                    codes = stack.arrays["codes"][index, : len(values)]
                    layout = replace(stack.layout, columns=values.shape[1])
                    member = replace(stack, layout=layout, arrays={"codes": codes})
                    _fill(member, values)
                    self.matrices[names[index]] = [member]
                stacks.append(stack)
            self._adapters[adapters] = stacks[0], stacks[1]
        return self._adapters[adapters]

    def _blank_floats(self, *shape: int) -> DeviceMatrix:
        """Its rows are padded only to the steps of the kernel, which are short for few columns."""
        (*rows, columns), target = shape, self._target
        step = min(BLOCK, max(16, 1 << (columns - 1).bit_length()))
        codes = torch.zeros(
            (*rows, columns + -columns % step), dtype=target.half, device=target.device
        )
        coding = next(name for name, kind in FLOAT_TYPES.items() if kind == target.half)
        arrays, levels = {"codes": codes.view(torch.uint8)}, codes.new_empty(0)
        return DeviceMatrix(Layout(coding, columns), arrays, None, target.half, levels)

    def _stack(self, members: list[list[DeviceMatrix]]) -> DeviceStack:
        """Where the members can be made contiguous, each becomes a view of the whole."""
        first = members[0][0]
        is_uniform = all(
            len(parts) == 1 and parts[0].layout == first.layout and parts[0].order is None
            for parts in members
        )
        if not is_uniform or not self._target.uses_triton:
            return DeviceStack(members, None)
        if self._blanks is None:
            arrays = {
                k: torch.stack([parts[0].arrays[k] for parts in members]) for k in first.arrays
            }
        else:
            arrays = {key: one.expand(len(members), -1, -1) for key, one in first.arrays.items()}
        views = [
            [replace(first, arrays={key: array[index] for key, array in arrays.items()})]
            for index in range(len(members))
        ]
        return DeviceStack(views, replace(first, arrays=arrays))

    def _parts(self, source: WeightSource, name: str, columns: int) -> list[DeviceMatrix]:
        return [self._matrix(part, columns) for part in source.parts(name)]

    def _matrix(self, part: WeightPart, columns: int) -> DeviceMatrix:
        layout = Layout.of(part.format, columns)
        if self._blanks is not None:
            if (key := (layout, part.rows, part.order is None)) not in self._blanks:
                self._blanks[key] = self._zeros(layout, part)
            return self._blanks[key]
        matrix, start = self._zeros(layout, part), 0
        for slab in part.slabs():
            for name, packed in layout.pack(slab).items():
                own = torch.from_numpy(packed).to(self._target.device)
                arranged = self._arranged(own, layout) if name == "codes" else own
                matrix.arrays[name][start : start + len(slab)] = arranged
            start += len(slab)
        return matrix

    def _arranged(self, codes: torch.Tensor, layout: Layout) -> torch.Tensor:
        if layout.coding == "u4":
            return codes.unflatten(1, (-1, 2, BLOCK // 4)).mT.flatten(1)
        if layout.coding == "e4m3" and self._target.fp8 == "e4m3fnuz":
            return codes.masked_fill(codes == 0x80, 0)  # AMD reads the bits of -0 as NaN.
        return codes

    def _zeros(self, layout: Layout, part: WeightPart) -> DeviceMatrix:
        target = self._target
        shapes = {"codes": (layout.code_bytes, torch.uint8)}
        if layout.group:
            shapes["scales"] = (layout.groups, FLOAT_TYPES[layout.scale_type])
        if layout.has_offsets:
            shapes["offsets"] = (layout.groups, torch.float32)
        arrays = {
            name: torch.zeros((part.rows, width), dtype=kind, device=target.device)
            for name, (width, kind) in shapes.items()
        }
        keeps_type = target.half != torch.float32 and layout.coding in ("f32", "f16")
        input_type = FLOAT_TYPES[layout.coding] if keeps_type else target.half
        order = None if part.order is None else target.upload(part.order)
        levels = torch.tensor(list(layout.levels), dtype=torch.uint8, device=target.device)
        return DeviceMatrix(layout, arrays, order, input_type, levels)
