"""Named arrays within files, whichever container they are in."""

import contextlib
import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import Stamp, changed, damaged, stamp_of
from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import FLOATS, numpy_type

ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "e4m3": 1, "e5m2": 1, "i8": 1, "i32": 4, "u32": 4}


@dataclass(frozen=True)
class StoredArray:
    name: str
    path: Path
    offset: int
    size: int
    """In bytes."""
    shape: tuple[int, ...]
    dtype: str
    stamp: Stamp | None = field(default=None, repr=False, compare=False)
    """The file's stamp when it was listed. Caches are keyed by it, so no other may be read."""

    def __str__(self) -> str:
        return f"{self.path}: {self.name}"

    def read(self, index: Any = ...) -> NDArray[Any]:
        """A copy of the values at a NumPy index. 32-bit integers come as unsigned words."""
        dtype = np.uint32 if self.dtype in ("i32", "u32") else numpy_type(self.dtype)
        return self._copy(lambda data: data.view(dtype).reshape(self.shape)[index])

    def read_bytes(self, rows: Any) -> Bytes:
        return self._copy(lambda data: data.reshape(self.shape[0], -1)[rows])

    def read_rows(self, start: int, stop: int) -> Bytes:
        """As `read_bytes` of a slice, without the page faults of a mapping."""
        row_bytes = self.size // self.shape[0]
        data = np.empty((min(stop, self.shape[0]) - start, row_bytes), np.uint8)
        with self._opened() as file:
            file.seek(self.offset + start * row_bytes)
            if file.readinto(data.data) != data.size:
                raise ValueError("the file ends within it")
        return data

    def _copy(self, select: Callable[[Bytes], NDArray[Any]]) -> NDArray[Any]:
        """The file is mapped anew for each read, so that its pages leave this process again."""
        with self._opened() as file:
            data = np.memmap(file, np.uint8, "r", self.offset, (self.size,))
            return np.array(select(data), order="C")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as file:
                self._require_stamp(file)
                yield file
                self._require_stamp(file)
        except ModelLoadError:
            raise
        except (OSError, ValueError) as error:
            raise damaged(self.path, f"{self.name} cannot be read: {error}") from None

    def _require_stamp(self, file: IO[bytes]) -> None:
        if self.stamp not in (None, stamp_of(file.fileno())):
            raise changed(self.path)


class ArrayCatalog:
    """A model's arrays. It notes those that are taken, so that none is left out unseen."""

    def __init__(self, location: Path, described_by: str, arrays: Iterable[StoredArray]) -> None:
        self.location = location
        self.mismatch = f"The weights and {described_by} do not belong together."
        self._arrays: dict[str, StoredArray] = {}
        self._stamps: dict[Path, Stamp] = {}
        for listed in arrays:
            if listed.path not in self._stamps:
                self._stamps[listed.path] = stamp_of(listed.path)
            array = replace(listed, stamp=self._stamps[listed.path])
            if (other := self._arrays.setdefault(array.name, array)) is not array:
                raise damaged(
                    array.path, f"{array.name} is stored twice, also in {other.path.name}"
                )
        self._untaken = dict(self._arrays)
        self._copies: dict[str, list[str]] = {}

    def joined(self, others: Mapping[str, StoredArray]) -> "ArrayCatalog":
        """A catalog with further arrays, each under the given name. None of those is taken yet."""
        added = ArrayCatalog(self.location, "", others.values())
        by_name = {name: added.look(array.name) for name, array in others.items()}
        both = copy.copy(self)
        both._arrays, both._untaken = self._arrays | by_name, self._untaken | by_name
        both._stamps = added._stamps | self._stamps
        return both

    def require_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if not path.exists() or stamp_of(path) != stamp:
                raise changed(path)

    def rename(self, usual_name: Callable[[str], str]) -> None:
        """Of several arrays that get one name, all but the first become its copies."""
        arrays, untaken = self._arrays, self._untaken
        self._arrays, self._untaken = {}, {}
        for stored in sorted(arrays, key=lambda name: usual_name(name) != name):
            name = usual_name(stored)
            if name in self._arrays:
                self._copies.setdefault(name, []).append(f"copy of {stored}")
                name = self._copies[name][-1]
            self._arrays[name] = arrays[stored]
            if stored in untaken:
                self._untaken[name] = arrays[stored]

    def copies_of(self, name: str) -> list[str]:
        return self._copies.get(name, [])

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    @property
    def all(self) -> list[StoredArray]:
        return list(self._arrays.values())

    @property
    def paths(self) -> list[Path]:
        return sorted({array.path for array in self.all})

    @property
    def untaken(self) -> list[StoredArray]:
        return list(self._untaken.values())

    def look(self, name: str) -> StoredArray:
        if name not in self._arrays:
            raise ModelLoadError(f"{self.location} lacks the tensor {name}. {self.mismatch}")
        return self._arrays[name]

    def take(
        self, name: str, dtypes: Collection[str], shape: tuple[int, ...] | None = None
    ) -> StoredArray:
        array = self.look(name)
        if shape is not None and array.shape != shape:
            raise self.misshapen(array, str(shape))
        if array.dtype not in dtypes:
            raise ModelLoadError(
                f"{array} has the type {array.dtype}, which is not supported here. "
                "Use a copy of the model in another format."
            )
        self._untaken.pop(name, None)
        return array

    def take_numbers(self, name: str) -> list[float]:
        numbers: list[float] = self.take(name, FLOATS).read().astype(float).tolist()
        return numbers

    def skip(self, *names: str) -> None:
        for name in names:
            self._untaken.pop(name, None)

    def skip_all(self, is_unused: Callable[[str], bool]) -> None:
        self.skip(*filter(is_unused, self._untaken))

    def member(self, array: StoredArray, index: int) -> StoredArray:
        """One slice along the first axis."""
        if len(array.shape) < 2 or index >= array.shape[0]:
            raise self.misshapen(array, f"that of a stack of more than {index}")
        size = array.size // array.shape[0]
        return replace(array, offset=array.offset + index * size, size=size, shape=array.shape[1:])

    def flattened(self, array: StoredArray, shape: tuple[int, ...]) -> StoredArray:
        """The array in `shape`, with further axes (as of a convolution) merged into the last."""
        if not array.shape:  # A scalar is a vector of one.
            array = replace(array, shape=(1,))
        kept = len(shape) - 1
        if (
            len(array.shape) < len(shape)
            or (*array.shape[:kept], math.prod(array.shape[kept:])) != shape
        ):
            raise self.misshapen(array, str(shape))
        return replace(array, shape=shape)

    def misshapen(self, array: StoredArray, expected: str) -> ModelLoadError:
        return ModelLoadError(
            f"{array} has the shape {array.shape}, not {expected}. {self.mismatch}"
        )
