"""GPTQ: words of codes [inputs, outputs], scales and words of zero points [groups, outputs]."""

import numpy as np

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.huggingface.store import SafetensorsStore, grouped_format
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.bits import Bytes, unpack_bits
from tokenmill.quant.formats import FLOATS, Matrix


class GptqStore(SafetensorsStore):
    def _check_settings(self) -> None:
        key = "checkpoint_format" if self._settings.get("checkpoint_format") else "format"
        self._convention = self._require(key, "gptq", ("gptq", "gptq_v2"))
        self._require("bits", "4", ("4", "8"))

    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        if f"{layer}.qweight" not in self.arrays:
            return None
        words = self.arrays.take(f"{layer}.qweight", ["i32"])
        bits = {(columns / 8, rows): 4, (columns / 4, rows): 8}.get(words.shape)  # type: ignore[arg-type]
        if bits is None or rows * bits % 32:
            raise self.arrays.misshapen(words, f"that of {rows} by {columns} codes of 4 or 8 bits")
        groups = self._scales(f"{layer}.scales").shape[0]
        scales = self.arrays.take(f"{layer}.scales", FLOATS, (groups, rows))
        group = self._group_size(scales, groups, columns, self._settings.get("group_size"))
        order = self._column_order(f"{layer}.g_idx", columns, group)
        if order is None and self._settings.get("desc_act") and groups > 1:
            self.arrays.look(f"{layer}.g_idx")
        zeros = self.arrays.take(f"{layer}.qzeros", ["i32"], (groups, rows * bits // 32))
        format = grouped_format("GPTQ", bits, scales, group, not self._is_symmetric(zeros, bits))

        def read(start: int, stop: int) -> Matrix:
            outputs = (slice(None), slice(start, stop))
            codes = unpack_bits(np.ascontiguousarray(words.read(outputs).T).view(np.uint8), bits)
            fields = {"scale": scales.read(outputs).T}
            if format.zero is not None:
                fields["zero"] = self._zero_points(zeros, bits)[outputs].T
            return Matrix(format, codes if order is None else codes.take(order, axis=1), fields)

        return Tensor(words, rows, format, read, order)

    def _zero_points(self, zeros: StoredArray, bits: int) -> Bytes:
        words = zeros.read()
        if self._convention == "gptq":
            # Each is stored less one. Adding to the whole word also undoes the borrow of a 0.
            words += np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        return unpack_bits(words.view(np.uint8), bits)

    def _is_symmetric(self, zeros: StoredArray, bits: int) -> bool:
        points, middle = self._zero_points(zeros, bits), 1 << (bits - 1)
        if (points == middle).all():
            return True
        # Every point one off the middle is a symmetric model under the other convention.
        is_shifted = any((points == middle + shift).all() for shift in (-1, 1))
        if is_shifted or (self._settings.get("sym") and not self._settings.get("dynamic")):
            raise ModelLoadError(
                f"{zeros} holds zero points that contradict the settings in {self._origin.name}. "
                f"Correct sym, or checkpoint_format, which is read as {self._convention}."
            )
        return False

    def finish(self) -> None:
        self.arrays.skip_all(self._is_zero_bias)

    def _is_zero_bias(self, name: str) -> bool:
        """Old versions of AutoGPTQ gave every layer a bias, which they left at zero."""
        array = self.arrays.look(name)
        return name.endswith(".bias") and array.dtype in FLOATS and not array.read().any()
