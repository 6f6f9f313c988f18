"""A torch device, and how to compute on it."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

Fp8 = Literal["e4m3", "e4m3fnuz"]

capture_lock = threading.Lock()
"""While a CUDA graph is captured, no thread may wait for the whole device or empty its cache."""


@contextlib.contextmanager
def out_of_memory_as(kind: type[Exception], message: str) -> Iterator[None]:
    """Raises `kind` when the device runs out of memory, which on MPS only the text tells."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            raise kind(message) from None
        raise


@dataclass(frozen=True)
class Target:
    device: torch.device
    half: torch.dtype
    """The type in which quantized weights are multiplied. If it is float32, all weights are."""
    uses_triton: bool
    replays: bool
    """Whether small steps have fixed shapes and run ahead. On CUDA they are then graphs."""
    vendor: Literal["nvidia", "amd"] | None = None
    """Whose card Triton compiles for. None in its interpreter."""
    fp8: Fp8 | None = None
    """The 8-bit floats that its tensor cores multiply."""
    is_invariant: bool = False
    """Whether every sum has one order for any batch, even where another would be quicker."""

    @property
    def kernel_options(self) -> dict[str, int]:
        """Triton would choose AMD's matrix instruction, and so the order of sums, by the tile."""
        return {"matrix_instr_nonkdim": 16} if self.vendor == "amd" else {}

    @property
    def is_cuda(self) -> bool:
        """True on ROCm too, which torch calls by that name."""
        return bool(self.device.type == "cuda")

    @property
    def widest(self) -> torch.dtype:
        return torch.float32 if self.device.type == "mps" else torch.float64

    def staged(self, array: NDArray[Any]) -> torch.Tensor:
        """A copy from which an upload need not wait for the work that is queued."""
        tensor = torch.from_numpy(np.array(array))
        return tensor.pin_memory() if self.is_cuda else tensor

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return self.staged(array).to(self.device, non_blocking=self.is_cuda)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Triton launches on the calling thread's device."""
        return torch.cuda.device(self.device) if self.is_cuda else contextlib.nullcontext()
