"""Batches and ways of sampling that together launch every variant of every kernel."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from tokenmill.backends.torch.padding import StepShape, feature_width
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import ADJUSTMENT, ROW_PARAMS, SamplingMetadata
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops import NUMPY_TYPES, Program
from tokenmill.ir.ops.input import inputs_of
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import pages_for

# No kernel chooses another variant beyond so many rows.
_MOST_INPUT_ROWS = 4096
_SAMPLING_OPTIONS: list[dict[str, float]] = [
    {"temperature": 0},
    {},
    {"top_k": 2, "top_p": 0.5, "min_p": 0.1, "top_logprobs": 1},
    {"typical_p": 0.5, "top_logprobs": 0},
]


def blank_batch(plan: ModelPlan, capacity: Capacity, shape: StepShape) -> Batch:
    """The smallest batch that can be padded to the shape. It writes only to the spare pages."""
    rows = min(2, shape.tile_rows)
    batch = _one_sequence(plan.programs["main"], rows, capacity.pages)
    if shape.has_adapters:
        batch = replace(batch, adapters=np.zeros(rows, np.int32))
    if shape.has_extra_pages:
        batch = replace(batch, extra_pages=np.full((len(plan.state), rows, 1), -1, np.int32))
    return batch


def whole_inputs(plan: ModelPlan, capacity: Capacity) -> Iterator[tuple[str, Batch]]:
    """For each program but the main one, a batch of each power of two, and of one more row."""
    for name, program in plan.programs.items():
        most = 0 if name == "main" else min(capacity.rows_of(name, program)[0], _MOST_INPUT_ROWS)
        fewest = max([op.span for op in program.ops if isinstance(op, OutputRows)], default=1)
        sizes = {(1 << bits) + more for bits, more in product(range(most.bit_length()), (0, 1))}
        for rows in sorted(rows for rows in sizes if fewest <= rows <= most):
            yield name, _one_sequence(program, rows, capacity.pages)


def sampling_variants(vocabulary_size: int, capacity: Capacity) -> Iterator[SamplingMetadata]:
    sizes = {min(rows, capacity.out_rows) for rows in (1, 2, 16)}
    for rows, options in product(sizes, _SAMPLING_OPTIONS):
        params = np.zeros(rows, ROW_PARAMS)
        usual = {"given_token": -1, "temperature": 1, "top_p": 1, "top_logprobs": -1}
        for name, value in (usual | options).items():
            params[name] = value
        yield SamplingMetadata(params, np.zeros(0, ADJUSTMENT))
        masked = params.copy()
        masked["masked"] = 1
        masks = np.ones((rows, -(-vocabulary_size // 32)), np.uint32)
        yield SamplingMetadata(masked, np.zeros(0, ADJUSTMENT), masks)


def _one_sequence(program: Program, rows: int, spare_pages: tuple[int, ...]) -> Batch:
    zeros, width = np.zeros(rows, np.int32), feature_width(program)
    return Batch(
        tokens=zeros if width is None else zeros - 1,
        positions=zeros,
        row_starts=indices([0, rows]),
        past_lens=indices([0]),
        block_tables=tuple(np.full((1, pages_for(rows)), page, np.int32) for page in spare_pages),
        out_rows=indices([0]),
        features=None if width is None else np.zeros((1, width), np.float32),
        inputs={
            name: np.zeros((rows, value.width), NUMPY_TYPES[value.dtype])
            for name, value in inputs_of(program).items()
        },
    )
