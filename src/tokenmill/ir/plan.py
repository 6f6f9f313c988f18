"""A traced model: its programs, the weights that they read and the state that they keep."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tokenmill.ir.ops import Op, Value

CacheFormat = Literal["f16", "q8"]


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    result: Value


@dataclass(frozen=True)
class WeightSpec:
    """A matrix or vector, made by stacking a checkpoint's tensors along their first axis."""

    segments: Mapping[str, int]
    """Each stored tensor's name, and its length along that axis."""
    columns: int | None = None
    """None for a vector."""
    copies: tuple[str, ...] = ()
    """Names under which a checkpoint may store the same values again."""
    is_vocabulary: bool = False
    """Whether it is the embedding or the output head."""

    @property
    def rows(self) -> int:
        return sum(self.segments.values())


@dataclass(frozen=True)
class StateGroup:
    """Attention layers that share a page table."""

    layers: int
    kv_heads: int
    head_size: int
    format: CacheFormat = "f16"
    """With q8, each head of each key and value is bytes with one scale."""


@dataclass(frozen=True)
class ModelPlan:
    programs: Mapping[str, Program]
    """By name. "main" turns a batch into logits."""
    weights: Mapping[str, WeightSpec]
    state: tuple[StateGroup, ...]
    context_window: int
    derived_tensors: tuple[str, ...] = ()
    """Endings of the names of tensors that checkpoints may store, but the program computes."""

    @property
    def vocabulary_size(self) -> int:
        return self.programs["main"].result.width

    def with_cache_format(self, format: CacheFormat) -> "ModelPlan":
        return replace(self, state=tuple(replace(group, format=format) for group in self.state))
