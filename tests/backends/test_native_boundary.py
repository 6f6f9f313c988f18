"""Bad ids and shapes raise; they never reach a kernel."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.checkpoints import VOCABULARY
from tests.support.executors import load_executor, one_sequence
from tokenmill.backends.cpu.packing import native_format
from tokenmill.contracts.sampling import ADJUSTMENT, RULE, SampleRows
from tokenmill.native import _native
from tokenmill.quant.formats import Field
from tokenmill.quant.recipes import Q4

Q8_CACHE = _native.CacheFormat.q8
PLAIN = _native.Activation.identity
TOKENS = _native.RowSet.tokens


def ints(*values):
    return np.array(values, np.int32)


def floats(columns):
    return np.zeros((4, columns), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": ints(1, VOCABULARY)}, "token id 420"),
        ({"tokens": ints(-1, 1)}, "token id -1"),
        ({"tokens": ints()}, "1 to 1024 tokens"),
        ({"tokens": np.ones(1025, np.int32)}, "1 to 1024 tokens"),
        ({"positions": ints(0)}, "1 positions"),
        ({"row_starts": ints(0, 3)}, "row_starts"),
        ({"row_starts": ints()}, "row_starts"),
        ({"row_starts": ints(0, 5, 2), "past_lens": ints(0, 0)}, "row_starts"),
        ({"past_lens": ints(15)}, "17 tokens does not fit"),
        ({"past_lens": ints(-1)}, "past length"),
        ({"past_lens": ints(2**31 - 1)}, "past length"),
        ({"page_tables": ()}, "page tables"),
        ({"page_tables": (ints([64]),)}, "page 64"),
        ({"page_tables": (ints([0], [1]),)}, "a row for each"),
        ({"out_rows": ints(2)}, "output row 2"),
        ({"out_rows": np.zeros(1025, np.int32)}, "output rows"),
        ({"tokens": ints(-3, 1), "features": floats(72)[:2]}, "token id -3"),
        ({"tokens": ints(-1, 1), "features": floats(71)}, "71"),
        ({"adapters": ints(0)}, "an adapter"),
        ({"source_lens": ints(1)}, "source"),
        ({"copies": ints([0, -1, 1])}, "page -1"),
    ],
)
def test_bad_batches(tiny, changes, message):
    with pytest.raises(ValueError, match=message):
        load_executor(tiny).forward(replace(one_sequence([5, 6]), **changes))


def test_other_integer_types_are_not_converted(tiny):
    with pytest.raises(TypeError):
        load_executor(tiny).forward(replace(one_sequence([5]), tokens=np.array([2**32 + 5])))


@pytest.mark.parametrize(
    ("field", "value", "adjusted", "message"),
    [
        ("given_token", VOCABULARY, [], "token id 420"),
        ("adjustments", 1, [VOCABULARY], "token id 420"),
        ("adjustments", 2, [1], "name 2 adjustments"),
        ("top_logprobs", VOCABULARY + 1, [], "no room"),
        ("temperature", np.nan, [], "out of range"),
        ("min_p", 2, [], "out of range"),
    ],
)
def test_bad_sampling_rules(tiny, field, value, adjusted, message):
    rules = np.zeros(1, RULE)
    rules[field] = value
    how = SampleRows(rules, np.array([(token, 1, 0) for token in adjusted], ADJUSTMENT))
    with pytest.raises(ValueError, match=message):
        load_executor(tiny).step(one_sequence([5]), how)


def matrix(size, **changes):
    return _native.Matrix(np.zeros(size, np.uint8), native_format(replace(Q4, **changes)), 32, 32)


def linear(program, columns, order):
    program.linear(
        TOKENS, floats(columns), matrix(576), order, None, PLAIN, False, None, floats(32)
    )


def embed(program, table):
    program.embed(table, _native.EmbedIndex.tokens, 0, floats(32))


def add(program, a, b):
    program.combine(TOKENS, _native.Combination.add, a, b, floats(8))


def attend(program, cache):
    rule = _native.AttentionRule(16, 1, 1, _native.Reach.causal, 0, 0, 0, 0, Q8_CACHE)
    program.attention(rule, *[floats(16)] * 3, None, None, cache, floats(16))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: embed(p, matrix(575)), "takes 576 bytes"),
        (lambda p: embed(p, matrix(576, scale=None)), "need scales"),
        (lambda p: embed(p, matrix(576, scale=Field("f16", 0))), "group of 0"),
        (lambda p: embed(p, matrix(576, scale=Field("f16", 40))), "group of 40"),
        (lambda p: embed(p, matrix(576, superscale=Field("u4", 256))), "half float"),
        (lambda p: embed(p, matrix(576, levels=(1,))), "16 levels"),
        (lambda p: linear(p, 31, None), "31"),
        (lambda p: linear(p, 32, ints(0)), "an order of 1"),
        (lambda p: linear(p, 32, ints(*range(1, 33))), "column 32"),
        (lambda p: add(p, floats(8), floats(9)), "9 columns"),
        (lambda p: add(p, floats(16)[:, ::2], floats(8)), "adjacent"),
        (lambda p: add(p, floats(8)[::-1], floats(8)), "overlap"),
        (lambda p: p.norm(TOKENS, floats(8), None, None, 3, 1.0, False, floats(8)), "divide"),
        (lambda p: p.rope(floats(8), floats(6), 4, False, floats(8)), "rotated"),
        (
            lambda p: attend(p, np.zeros((2, 9), "u1")),
            "needs 640 bytes",
        ),
    ],
)
def test_bad_shapes(build, message):
    with pytest.raises(ValueError, match=message):
        build(_native.Program(_native.Device("portable", 1)))
