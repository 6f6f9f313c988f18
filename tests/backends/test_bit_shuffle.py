"""Native packing of stored rows, beside decoding them and packing the result."""

import numpy as np
import pytest

from tokenmill.backends.cpu.bit_shuffle import pack_stored
from tokenmill.backends.cpu.packing import pack
from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.native import _native
from tokenmill.quant.encoding import float_encoding
from tokenmill.quant.formats import FLOATS

QUANTIZED = {name: kind.encoding for name, kind in BLOCK_TYPES.items() if kind.encoding}
ENCODINGS = QUANTIZED | {name: float_encoding(name) for name in FLOATS}


def random_blocks(encoding, count):
    """Those with finite scales, and the others."""
    blocks = np.random.default_rng(0).integers(0, 256, (count, 1, encoding.block_bytes), np.uint8)
    has_scales = bool(encoding.format.fields)
    is_finite = np.array([not has_scales or encoding.decode(one).is_finite() for one in blocks])
    return blocks[is_finite, 0], blocks[~is_finite, 0]


@pytest.mark.parametrize("name", ENCODINGS)
def test_random_rows_give_the_same_bytes(name):
    encoding = ENCODINGS[name]
    finite, _ = random_blocks(encoding, 200)
    # A whole panel and a part of a tile; two stretches and, if the blocks allow, a shorter one.
    picks = np.random.default_rng(1).integers(len(finite), size=(37, 650 // encoding.block_columns))
    stored = finite[picks].reshape(37, -1)
    np.testing.assert_array_equal(pack_stored(encoding, stored), pack(encoding.decode(stored)))


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q4_K", "Q6_K", "IQ1_M", "MXFP4"])
def test_a_scale_that_is_not_finite_is_noticed_in_every_place(name):
    encoding = QUANTIZED[name]
    finite, others = random_blocks(encoding, 800)
    assert len(others)
    for place in range(40):
        stored = finite[:40].copy()
        stored[place] = others[place % len(others)]
        assert pack_stored(encoding, stored.reshape(4, -1)) is None


def test_a_description_cannot_leave_its_memory():
    def shuffle(line, term):
        return _native.BitShuffle(8, np.uint32([line]), np.uint32([term]))

    with pytest.raises(ValueError, match="word 2 is outside"):
        shuffle([4, 1, 0, 0, 0], [2, 0, 0, 1])
    with pytest.raises(ValueError, match="2 terms, not 1"):
        shuffle([4, 2, 0, 0, 0], [1, 0, 0, 1])
    with pytest.raises(ValueError, match="do not fit"):
        shuffle([4, 1, 0, 0, 0], [1, 0, 0, 1]).pack(
            np.zeros((33, 8), np.uint8), np.zeros((2, 64), np.uint8)
        )
