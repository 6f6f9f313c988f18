"""The native runtime refuses a damaged program with a message, and no program makes it crash."""

import contextlib
import importlib
import pkgutil
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.every_operation import plan_with_every_operation
from tests.support.executors import one_sequence
from tests.support.random_weights import RandomWeights
from tokenmill.backends import cpu
from tokenmill.backends.cpu import records
from tokenmill.backends.cpu.lowering import OPERATIONS, lower
from tokenmill.backends.cpu.records import HEADER, record, seal
from tokenmill.backends.cpu.running import run
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.arrays import indices
from tokenmill.native import _native

DEVICE = _native.Device(_native.supported_instruction_sets()[-1], 1)


@pytest.fixture(scope="module")
def model():
    plan = plan_with_every_operation()
    weights = PackedWeights(
        plan, RandomWeights(plan, lambda name: ["q4+order" if name.startswith("3.") else "q4"])
    )
    lowered, _ = lower(plan, weights.layouts, Capacity(8, 8, (64, 64, 64)))
    return lowered, weights.blocks


BATCH = replace(one_sequence([1, 2, 7, 4, 5]), out_rows=indices([4]), adapters=indices([1] * 5))


def load(lowered, blocks):
    return _native.Executable(DEVICE, lowered, blocks, None)


def test_the_fuzzed_program_has_every_operation_of_one_rank_and_runs(model):
    for module in pkgutil.iter_modules(cpu.__path__):  # A topic's operations come with its module.
        importlib.import_module(f"{cpu.__name__}.{module.name}")
    traced = {type(op) for op in plan_with_every_operation().programs["main"].ops}
    assert {kind.__name__ for kind in OPERATIONS.options.keys() - traced} == {
        "AllReduce",
        "AllGather",
    }
    program = load(*model).program("main")
    run(program, BATCH)
    assert np.abs(program.value("output.result")[0]).min() > 0


def test_another_version_is_refused(model, monkeypatch):
    lowered, blocks = model
    monkeypatch.setattr(records, "VERSION", records.VERSION + 1)
    with pytest.raises(ValueError, match=f"has version {records.VERSION}, and this runtime reads"):
        load(seal([lowered[HEADER.size :]]), blocks)


def test_any_truncation_and_any_flipped_bit_is_refused(model):
    lowered, blocks = model
    generator = random.Random(0)
    for place in [*range(HEADER.size), *generator.sample(range(len(lowered)), 200)]:
        with pytest.raises(ValueError, match="cannot be loaded: it is truncated"):
            load(lowered[:place], blocks)
        damaged = bytearray(lowered)
        damaged[place] ^= 1 << generator.randrange(8)
        with pytest.raises(ValueError, match="cannot be loaded"):
            load(bytes(damaged), blocks)


def test_no_program_with_a_sound_checksum_crashes(model):
    lowered, blocks = model
    body, generator = lowered[HEADER.size :], random.Random(0)
    integers = [
        found.end() + 8 * index
        for found in re.finditer(rb"q(.)\0\0\0", body, re.DOTALL)
        for index in range(found[1][0])
    ]
    extremes = [-(2**63), -1, 0, 1, 2, 3, 16, 64, 2**13, 2**28, 2**30 - 1, 2**31, 2**63 - 1]
    outcomes = {"loaded": 0, "refused": 0}
    for _ in range(3000):
        mutant = bytearray(body)
        if generator.random() < 0.8:
            place = generator.choice(integers)
            nearby = int.from_bytes(body[place : place + 8], "little", signed=True)
            value = generator.choice([*extremes, nearby - 1, nearby + 1, nearby + 4, 2 * nearby])
            mutant[place : place + 8] = value.to_bytes(8, "little", signed=True)
        else:
            place = generator.randrange(len(body))
            mutant[place : place + generator.choice([1, 1, len(body)])] = generator.randbytes(1)
        try:
            program = load(seal([mutant]), blocks).program("main")
        except (ValueError, MemoryError):
            outcomes["refused"] += 1
            continue
        outcomes["loaded"] += 1
        with contextlib.suppress(ValueError):
            run(program, BATCH)
    assert min(outcomes.values()) > 200


Q4 = {"coding": "u4", "scale": "f16", "scale_group": 32}
LEVELS = {"coding": "levels", "levels": [0] * 16}
STACK = {
    "block": 0,
    "rows": 32,
    "columns": 32,
    "part_rows": [32],
    "part_formats": [0],
    "part_orders": [-1],
    "part_offsets": [0],
}
VALUE = [0, 0, 32]
LINEAR = {
    "op": "linear",
    "rows": "tokens",
    "x": VALUE,
    "out": VALUE,
    "weight": 0,
    "function": "identity",
    "gated": 0,
}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("format", {"scale": None, "scale_group": None}, "need scales"),
        ("format", {"scale_group": 0}, "group of 0"),
        ("format", {"scale_group": 40}, "group of 40"),
        ("format", {"superscale": "u4", "superscale_group": 256}, "half float"),
        ("format", {"coding": "levels", "levels": [1]}, "16 levels"),
        ("format", {"coding": "small_levels", "levels": [16] * 16}, "16 is not small"),
        ("format", {"top_bits": 1}, "only levels can have"),
        ("format", LEVELS | {"codebook": [0] * 3, "entry_group": 8}, "cannot have 3 entries"),
        ("format", LEVELS | {"codebook": [0] * 4, "entry_group": 2}, "4 or 8 inputs"),
        ("format", {"zero": "f16", "zero_group": 32}, "cannot have this type"),
        ("format", {"coding": "u1"}, "'u1' is not a known coding"),
        ("order", {"inputs": [1]}, "column 1"),
        ("stack", {"part_orders": [0]}, "an order of 1"),
        ("stack", {"part_offsets": [4]}, "takes 576 bytes"),
        ("stack", {"rows": 64}, "do not fill"),
        ("buffer", {"type": "i32"}, "wrong data type"),
        ("buffer", {"rows": "outputs"}, "wrong set of rows"),
        ("instruction", {"x": [0, 0, 31]}, "record 5, the value 'x' has 31 columns"),
        ("instruction", {"x": [0, 1, 32]}, "outside its buffer"),
        ("instruction", {"weight": None}, "'weight' is missing"),
        ("instruction", {"weight": 0.0}, "'weight' has the wrong type"),
        ("instruction", {"clamp": 7.0}, "'clamp' is not known"),
        ("instruction", {"op": "scan"}, "no operation 'scan'"),
        ("instruction", {"op": "all_reduce"}, "needs a communicator"),
    ],
)
def test_a_refusal_names_its_cause(kind, changes, message):
    sound = {
        "format": Q4,
        "order": {"inputs": [0]},
        "stack": STACK,
        "program": {"name": "main", "tokens": 4, "outputs": 4},
        "buffer": {"type": "f32", "rows": "tokens", "width": 32},
        "instruction": LINEAR,
    }
    changed = sound | {kind: sound[kind] | changes}
    with pytest.raises(ValueError, match=message):
        load(seal(map(record, changed, changed.values())), [np.zeros(576, np.uint8)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_reads": [[-1, -1], [-1, 64]]}, "read state page 64"),
        ({"state_reads": [[-1, -1], [-2, -1]]}, "read state page -2"),
        ({"state_reads": [[-1, -1]]}, "a page for each state group"),
        ({"state_reads": [[-1], [-1]]}, "a page for each state group"),
        ({"state_reads": [[-1, -1], [2, -1]]}, "read by one sequence and written by another"),
        ({"state_writes": [[1, 0, 64]]}, "written state page 64"),
        ({"state_writes": [[1, 5, 9]]}, "written state row 5"),
        ({"state_writes": [[2, 0, 9]]}, "written state group 2"),
        ({"state_writes": [[0, 0, 9]]}, "group 0 is not recurrent"),
        ({"state_writes": [[1, 1, 8], [1, 0, 9]]}, "sorted by row"),
        ({"state_writes": [[1, 0, 9], [1, 4, 9]]}, "page 9 is written twice"),
    ],
)
def test_bad_pages_of_recurrent_state(model, changes, message):
    two_sequences = replace(
        BATCH,
        row_starts=indices([0, 2, 5]),
        past_lens=indices([1, 1]),
        block_tables=(indices([[1], [2]]),) * 2,
        out_rows=indices([1, 4]),
        **{name: indices(value) for name, value in changes.items()},
    )
    with pytest.raises(ValueError, match=message):
        run(load(*model).program("main"), two_sequences)
