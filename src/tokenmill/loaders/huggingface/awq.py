"""AWQ with 4 bits, in AutoAWQ's layouts."""

import numpy as np

from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.huggingface.store import SafetensorsStore, grouped_format
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.bits import Bytes, unpack_bits
from tokenmill.quant.formats import FLOATS, Matrix

_WORD_CODES = 8


class AwqStore(SafetensorsStore):
    def _check_settings(self) -> None:
        settings = self._settings
        self._require("bits" if "bits" in settings else "w_bit", "4", ("4",))
        key = "version" if settings.get("version") else "format"
        self._version = self._require(key, "gemm", ("gemm", "gemv"))
        self._require("backend", "autoawq", ("autoawq", "auto", "auto_trainable"))
        self._declared_group = settings.get("group_size", settings.get("q_group_size"))

    def _quantized(self, layer: str, rows: int, columns: int) -> Tensor | None:
        if f"{layer}.qweight" not in self.arrays:
            return None
        return (self._gemm if self._version == "gemm" else self._gemv)(layer, rows, columns)

    def _gemm(self, layer: str, rows: int, columns: int) -> Tensor:
        """The GEMM layout: all arrays are [inputs, outputs], and a word holds eight outputs."""
        width = -(-rows // _WORD_CODES)
        words = self.arrays.take(f"{layer}.qweight", ["i32"], (columns, width))
        groups = self._scales(f"{layer}.scales").shape[0]
        scales = self.arrays.take(f"{layer}.scales", FLOATS, (groups, rows))
        zeros = self.arrays.take(f"{layer}.qzeros", ["i32"], (groups, width))
        group = self._group_size(scales, groups, columns, self._declared_group)
        format = grouped_format("AWQ", 4, scales, group, has_zeros=True)

        def read(start: int, stop: int) -> Matrix:
            fields = {
                "scale": scales.read((slice(None), slice(start, stop))).T,
                "zero": _outputs(zeros, start, stop),
            }
            return Matrix(format, _outputs(words, start, stop), fields)

        return Tensor(words, rows, format, read)

    def _gemv(self, layer: str, rows: int, columns: int) -> Tensor:
        """The GEMV layout: all arrays are [outputs, inputs], and the groups are padded."""
        words = self.arrays.take(f"{layer}.qweight", ["i32"], (rows, -(-columns // _WORD_CODES)))
        declared = self._declared_group
        groups = -(-columns // declared) if type(declared) is int and declared > 0 else 1
        scales = self._scales(f"{layer}.scales")
        padded = scales.shape[1]
        if scales.shape[0] != rows or not groups <= padded < groups + 4 * _WORD_CODES:
            raise self.arrays.misshapen(scales, f"that of {rows} rows of {groups} groups")
        zeros = self.arrays.take(f"{layer}.qzeros", ["i32"], (rows, -(-padded // _WORD_CODES)))
        group = self._group_size(scales, groups, columns, declared)
        format = grouped_format("AWQ", 4, scales, group, has_zeros=True)

        def read(start: int, stop: int) -> Matrix:
            own = slice(start, stop)
            fields = {
                "scale": scales.read((own, slice(groups))),
                "zero": unpack_bits(zeros.read_bytes(own), 4)[:, :groups],
            }
            return Matrix(format, unpack_bits(words.read_bytes(own), 4)[:, :columns], fields)

        return Tensor(words, rows, format, read)


def _outputs(array: StoredArray, start: int, stop: int) -> Bytes:
    """Unpacks codes to [outputs, inputs]. A word holds its even outputs, then its odd ones."""
    first, skipped = divmod(start, _WORD_CODES)
    words = array.read((slice(None), slice(first, -(-stop // _WORD_CODES))))
    nibbles = unpack_bits(words.view(np.uint8), 4).reshape(len(words), -1, 2, 4)
    return nibbles.transpose(1, 3, 2, 0).reshape(-1, len(words))[skipped : skipped + stop - start]
