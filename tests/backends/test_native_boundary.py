"""Bad ids and shapes in a batch raise; they never reach a kernel."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.checkpoints import VOCABULARY
from tests.support.executors import load_executor, one_sequence
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.sampling import ADJUSTMENT, ROW_PARAMS, SamplingMetadata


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
        ({"block_tables": ()}, "block tables"),
        ({"block_tables": (ints([64]),)}, "page 64"),
        ({"block_tables": (ints([0], [1]),)}, "a row for each"),
        ({"out_rows": ints(2)}, "output row 2"),
        ({"out_rows": np.zeros(1025, np.int32)}, "output rows"),
        ({"tokens": ints(-3, 1), "features": floats(72)[:2]}, "token id -3"),
        ({"tokens": ints(-1, 1), "features": floats(71)}, "71"),
        ({"adapters": ints(0)}, "an adapter"),
        ({"source_lens": ints(1)}, "source"),
        ({"copies": ints([0, -1, 1])}, "page -1"),
        ({"copies": ints([1, 0, 1])}, "state group 1"),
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
    rules = np.zeros(1, ROW_PARAMS)
    rules[field] = value
    sampling = SamplingMetadata(rules, np.array([(token, 1, 0) for token in adjusted], ADJUSTMENT))
    with pytest.raises(ValueError, match=message):
        load_executor(tiny).step(one_sequence([5]), sampling)


def test_a_page_of_another_size_is_not_imported(tiny):
    executor = load_executor(tiny)
    with pytest.raises(ValueError, match="a page has"):
        executor.import_page(0, 1, executor.export_page(0, 0)[:-1])


def test_a_cache_that_the_system_refuses_is_a_load_error(tiny):
    with pytest.raises(ModelLoadError, match="refused the memory"):
        load_executor(tiny, capacity=Capacity(8, 8, (2**30 - 1,)))
