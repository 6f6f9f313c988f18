"""The cases of each operation. test_operations.py runs each on every back end.

A case traces a small program into `model` and says which batches to run. Token i stands for row i
of each `model.input`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from typing import get_args

import numpy as np

from tests.support.executors import CACHE_FORMATS, ArrayModel, one_sequence
from tests.support.formats import FORMATS, random_matrix
from tokenmill.backends.batch_slices import rows_of
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops import Activation, Value
from tokenmill.ir.ops.activate import Activate
from tokenmill.ir.ops.all_gather import AllGather
from tokenmill.ir.ops.all_reduce import AllReduce
from tokenmill.ir.ops.attention import Attention, AttentionStyle, DistanceBias
from tokenmill.ir.ops.clamp import Clamp
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.constant import Constant
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.mean_rows import MeanRows
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.router import Router
from tokenmill.ir.ops.sum_groups import SumGroups
from tokenmill.ir.tracer import Tracer


@dataclass(frozen=True)
class Trial:
    result: Value
    batches: list[Batch]
    tolerance: float = 3e-6
    """The relative error of the worst row. With 0, the bits must be the reference's."""
    absolute: float | None = None
    """Compares each value alone, and allows it this much beside the relative tolerance."""
    cache: str = "f16"
    source: Batch | None = None
    """What the program "source" runs first."""
    ranks: int = 1
    """The back end runs the plan split over so many, and the reference runs it whole."""


@dataclass(frozen=True)
class Case:
    op: type
    name: str
    parameters: dict
    trace: Callable

    def build(self, is_emulated=False):
        """An emulated GPU gets shorter runs."""
        model = ArrayModel(Tracer())
        model.is_emulated = is_emulated
        return model, self.trace(model, np.random.default_rng(0))


CASES: list[Case] = []


def case(op, **choices):
    """Adds a case of the operation for each combination of the choices."""

    def add(trace):
        for values in product(*choices.values()):
            given = dict(zip(choices, values, strict=True))
            name = "-".join([op.__name__, trace.__name__, *map(str, values)])
            CASES.append(Case(op, name, given, partial(trace, **given)))
        return trace

    return add


def chunks(rows, cuts=(), **fields):
    """One sequence, cut into batches. `fields` are those of the whole sequence's batch."""
    whole = replace(one_sequence(range(rows)), **fields)
    return [rows_of(whole, *span) for span in pairwise([0, *cuts, rows])]


def exact_in_int8(random, rows, columns, format="q8"):
    """Activations that quantizing leaves unchanged, so that integer kernels get no slack."""
    has_subscales = format in FORMATS and FORMATS[format].superscale is not None
    group = 256 if has_subscales else 32
    blocks = random.integers(-127, 128, (rows, -(-columns // group), group))
    blocks[:, :, : min(group, columns) : 32] = 127
    scales = 2.0 ** random.integers(-9, -5, (*blocks.shape[:2], 1))
    return (blocks * scales).reshape(rows, -1)[:, :columns]


def exact_in_any_order(random, rows, columns):
    return random.integers(-127, 128, (rows, columns)) // 127 * 127 / 4096


@case(Input)
def two_by_name(model, random):
    inputs = {name: random.normal(size=(9, 37)).astype(np.float32) for name in "ab"}
    first = model.tracer.scale(model.tracer.scale(model.input(random.normal(size=(9, 37))), 2), 2)
    b, a = (model.tracer.emit(Input(name, 37)) for name in "ba")
    result = model.tracer.subtract(model.tracer.add(first, a), b)
    return Trial(result, chunks(9, [1], inputs=inputs), tolerance=0)


@case(Embed, format=FORMATS)
def table(model, random, format):
    weight = model.weight(random_matrix(random, format, 45, 600))
    is_rounded_otherwise = FORMATS[format].offset or FORMATS[format].zero
    return Trial(model.tracer.embed(weight), chunks(45), 2e-7 if is_rounded_otherwise else 0)


@case(Embed)
def features_and_positions(model, random):
    tokens = model.input(random.normal(size=(4, 37)))
    positions = model.tracer.embed(model.weight(random.normal(size=(6, 37))), "positions", 2)
    features = random.normal(size=(2, 37)).astype(np.float32)
    batches = chunks(4, tokens=indices([3, -2, -1, 0]), features=features)
    return Trial(model.tracer.add(tokens, positions), batches, tolerance=0)


@case(Embed)
def with_a_stand_in(model, random):
    second = model.tracer.emit(Embed(model.weight(random.normal(size=(4, 74))), 74, stand_in=2))
    result = model.tracer.add(second, model.input(random.normal(size=(4, 37))))
    features = random.normal(size=(2, 37)).astype(np.float32)
    return Trial(result, chunks(4, tokens=indices([3, -2, -1, 0]), features=features), tolerance=0)


@case(Constant)
def added(model, random):
    x, constant = model.input(random.normal(size=(9, 37))), model.weight(random.normal(size=37))
    return Trial(model.tracer.add(x, model.tracer.constant(constant)), chunks(9), tolerance=0)


@case(Linear, format=FORMATS, shape=[(7, 5), (96, 256), (40, 1100)])
def with_bias_and_residual(model, random, format, shape):
    rows, (outputs, inputs) = 75 if model.is_emulated else 200, shape
    x = model.input(exact_in_int8(random, rows, inputs, format))
    residual = model.input(random.normal(size=(rows, outputs)))
    weight = model.weight(random_matrix(random, format, outputs, inputs))
    out = model.tracer.linear(x, weight, model.weight(random.normal(size=outputs)))
    every_group_size = [1, 4] if model.is_emulated else np.cumsum(range(1, 14)).tolist()
    return Trial(model.tracer.add(residual, out), chunks(rows, every_group_size))


@case(Linear, gated=[False, True])
def parts_with_their_own_formats_and_column_orders(model, random, gated):
    order = random.permutation(256).astype(np.int32)
    parts = [("zero points", 40, order), ("bf16", 9, None), ("Q4_0", 15, order[::-1].copy())]
    weight = model.in_parts(*((random_matrix(random, f, n, 256), o) for f, n, o in parts))
    residual = model.input(random.normal(size=(30, 64)))
    bias = None if gated else model.weight(random.normal(size=64))
    out = model.tracer.linear(model.input(exact_in_any_order(random, 30, 256)), weight, bias)
    result = model.tracer.gate(out) if gated else model.tracer.add(out, residual)
    return Trial(result, chunks(30, [1, 8]))


@case(Linear)
def activations_are_rounded_to_the_nearest_step(model, random):
    x = model.input(random.normal(size=(9, 256)))
    result = model.tracer.linear(x, model.weight(random.normal(size=(256, 256)), "q8"))
    return Trial(result, chunks(9), tolerance=0.007)


@case(Linear, format=["f32", "q8"])
def followed_by_an_activation(model, random, format):
    x, bias = model.input(exact_in_int8(random, 15, 40)), model.weight(random.normal(size=50))
    out = model.tracer.linear(x, model.weight(random.normal(size=(50, 40)), format), bias)
    result = model.tracer.add(model.tracer.activate(out, "gelu"), model.tracer.constant(bias))
    return Trial(result, chunks(15))


@case(Linear)
def with_an_epilogue(model, random):
    x, residual = (model.input(random.normal(size=(15, width))) for width in (40, 48))
    weight = model.weight(random.normal(size=(96, 40)))
    return Trial(model.tracer.emit(Linear(x, weight, None, "silu", True, residual)), chunks(15))


@case(Gate, format=["f32", "q4"], width=[48, 21])
def swiglu(model, random, format, width):
    """The CPU fuses only the first width into the product."""
    x = model.input(exact_in_int8(random, 15, 40))
    both = model.tracer.linear(x, model.weight(random.normal(size=(2 * width, 40)), format))
    return Trial(model.tracer.gate(both), chunks(15))


@case(Gate)
def with_a_limit(model, random):
    x = model.input(random.normal(size=(15, 40)))
    both = model.tracer.linear(x, model.weight(random.normal(size=(64, 40))))
    return Trial(model.tracer.emit(Gate(both, "silu", limit=4.0)), chunks(15))


@case(Activate, function=get_args(Activation))
def over_the_whole_range(model, random, function):
    values = np.concatenate([np.linspace(-80, 80, 999), np.geomspace(1e-6, 4, 50), [0]])
    result = model.tracer.activate(model.input(values[None]), function, 1, 0.3)
    return Trial(result, chunks(1), tolerance=2e-6, absolute=2e-7)


@case(Combine, how=["add", "subtract", "multiply"], width=[37, 1])
def elementwise(model, random, how, width):
    a, b = (model.input(random.normal(size=(9, columns))) for columns in (37, width))
    return Trial(model.tracer.emit(Combine(how, a, b)), chunks(9), tolerance=0)


@case(Norm, group_and_weights=[(70, 70), (14, 14), (14, 70)], centers=[False, True])
def over_many_sizes(model, random, group_and_weights, centers):
    group, weights = group_and_weights
    x = model.input(random.normal(1, size=(9, 70)) * np.logspace(-4, 4, 9)[:, None])
    weight, bias = (model.weight(random.normal(size=weights)) for _ in range(2))
    result = model.tracer.norm(x, group, 1e-5, centers, weight, bias if centers else None)
    return Trial(result, chunks(9))


@case(Rotation)
def of_far_positions(model, random):
    model.input(np.zeros((9, 4)))
    result = model.tracer.rotation(np.geomspace(1, 1e-4, 8).tolist(), 1.2)
    return Trial(result, chunks(9, positions=indices(range(100, 1000, 100))))


@case(Rotation)
def on_three_axes(model, random):
    positions = model.tracer.emit(Input("positions", 3, "i32"))
    result = model.tracer.emit(Rotation((1, 0.3, 0.1, 0.03), 1.2, positions, (0, 2, 1, 2)))
    inputs = {"positions": random.integers(0, 900, (9, 3), np.int32)}
    return Trial(result, chunks(9, [1], inputs=inputs))


@case(PositionScale, offset=[0, 1])
def around_the_ends_of_periods(model, random, offset):
    model.input(np.zeros((9, 4)))
    positions = indices([0, 98, 99, 100, 101, 199, 200, 700, 999])
    result = model.tracer.emit(PositionScale(100, 0.3, offset))
    return Trial(result, chunks(9, [1], positions=positions))


@case(Clamp)
def on_both_sides(model, random):
    _, x = model.input(random.normal(size=(9, 40))).split(3, 37)
    return Trial(model.tracer.emit(Clamp(x, 0.75)), chunks(9, [1]), tolerance=0)


@case(Clamp)
def between_learned_bounds(model, random):
    x, bounds = model.input(random.normal(size=(9, 37))), model.weight(np.array([-0.25, 0.75]))
    return Trial(model.tracer.emit(Clamp(x, bounds=bounds)), chunks(9, [1]), tolerance=0)


@case(Combine, how=["add", "multiply"])
def with_a_column_for_each_head(model, random, how):
    heads, gates = model.input(random.normal(size=(9, 3 * 21 + 3))).split(3 * 21, 3)
    return Trial(model.tracer.emit(Combine(how, heads, gates)), chunks(9, [1]), tolerance=0)


@case(Rope, sizes=[(6, 6), (64, 64), (80, 80), (80, 36)], neighbours=[False, True])
def whole_and_partial(model, random, sizes, neighbours):
    head_size, rotated = sizes
    rotation = model.tracer.rotation(np.geomspace(1, 1e-4, rotated // 2).tolist(), 1.2)
    _, x = model.input(random.normal(size=(600, 3 + 3 * head_size))).split(3, 3 * head_size)
    return Trial(model.tracer.rope(x, rotation, head_size, neighbours), chunks(600))


def long_run(model, **fields):
    """The last steps of either are long enough to be split over the context."""
    if model.is_emulated:
        return chunks(290, [1, 288, 289], **fields)
    return chunks(560, [1, 2, 21, 255, 256, 257, 540, 541], **fields)


def attention(model, parts, head_size, is_cached=True, mask_input=None, **style):
    queries, keys, values = parts
    style, kv_heads = AttentionStyle(head_size, head_size**-0.5, **style), keys.width // head_size
    return model.tracer.emit(
        Attention(queries, keys, values, kv_heads, style, is_cached, mask_input)
    )


@case(Attention, heads=[(1, 1, 6), (6, 2, 64), (7, 1, 80), (2, 2, 128)], cache=CACHE_FORMATS)
def long_causal(model, random, heads, cache):
    query_heads, kv_heads, size = heads
    widths = (query_heads * size, kv_heads * size, kv_heads * size)
    parts = model.input(1.5 * random.normal(size=(560, sum(widths)))).split(*widths)
    return Trial(attention(model, parts, size), long_run(model), tolerance=1e-5, cache=cache)


@case(
    Attention,
    style=[
        {"window": 1},
        {"window": 37},
        {"window": 270, "sinks": 5},
        {"window": 20, "sinks": 33},
        {"softcap": 2.0},
        {"slopes": (0.5, 0.1, 0.01, 0.0)},
        {"mask": "chunk", "window": 37},
        {"mask": "chunk", "window": 270, "sinks": 5},
    ],
)
def long_styled(model, random, style):
    parts = model.input(1.5 * random.normal(size=(560, 160))).split(80, 40, 40)
    return Trial(attention(model, parts, 20, **style), long_run(model), tolerance=1e-5)


@case(Attention, mask=["causal", "bidirectional"], rows=[1, 23, 300])
def without_a_cache_and_with_distance_biases(model, random, mask, rows):
    parts = model.input(random.normal(size=(rows, 120))).split(40, 40, 40)
    bias = DistanceBias(model.weight(random.normal(size=2 * 4)), (3, 2, 2, 1, 0, 1, 3, 3, 2))
    result = attention(model, parts, 20, is_cached=False, mask=mask, distance_bias=bias)
    return Trial(result, chunks(rows), tolerance=1e-5)


@case(Attention, window=[1, 37])
def with_a_window_in_both_directions(model, random, window):
    parts = model.input(random.normal(size=(300, 120))).split(40, 40, 40)
    result = attention(model, parts, 20, is_cached=False, mask="bidirectional", window=window)
    return Trial(result, chunks(300), tolerance=1e-5)


@case(Attention)
def within_windows(model, random):
    """One window is longer than a segment of the CPU's, and a sequence ends within another."""
    parts = model.input(random.normal(size=(340, 120))).split(40, 40, 40)
    result = attention(model, parts, 20, is_cached=False, mask="windows")
    types = np.repeat(indices([0, 1, 2, 0, 3]), [4, 1, 270, 40, 25])
    (batch,) = chunks(340, token_types=types)
    batch = replace(batch, row_starts=indices([0, 290, 340]), past_lens=indices([0, 0]))
    return Trial(result, [replace(batch, block_tables=())], tolerance=1e-5)


@case(Input)
def left_out(model, random):
    positions = model.tracer.emit(Input("positions", 3, "i32", default="positions"))
    angles = model.tracer.emit(Rotation((1, 0.3), 1, positions, (2, 1)))
    result = model.tracer.add(angles, model.tracer.emit(Input("more", 4, default="zeros")))
    more = {"more": random.normal(size=(9, 4)).astype(np.float32)}
    return Trial(result, [*chunks(9, inputs=more), *chunks(9, [1])])


@case(Attention, window=[None, 20], cache=["f16", "q8"])
def with_spans(model, random, window, cache):
    """The second span crosses a segment of the CPU's, and the last batch begins within one."""
    rows, tokens = random.normal(size=(300, 160)).astype(np.float32), np.arange(300, dtype=np.int32)
    for start, stop in ((3, 9), (10, 50), (240, 270), (280, 300)):
        tokens[start:stop] = -1 - tokens[start:stop]
    result = attention(model, model.input(rows).split(80, 40, 40), 20, mask="spans", window=window)
    batches = chunks(300, [2, 60, 61, 275], tokens=tokens, features=rows)
    batches.append(rows_of(batches[-1], 10, 25))
    return Trial(result, batches, tolerance=1e-5, cache=cache)


@case(Attention, mask=["tree", "indices"])
def with_a_mask_input(model, random, mask):
    places = np.arange(40)
    columns = {
        "tree": [np.minimum(places, 18), np.where(places > 20, places - 2, -1)],
        "indices": [places // 2, places // 3 - 1, np.full(40, 25)],
    }
    given = np.stack(columns[mask], axis=1).astype(np.int32)
    mask_input = model.tracer.emit(Input("mask", given.shape[1], "i32"))
    parts = model.input(random.normal(size=(40, 160))).split(80, 40, 40)
    result = attention(model, parts, 20, mask=mask, mask_input=mask_input)
    return Trial(result, chunks(40, [10, 30], inputs={"mask": given}), tolerance=1e-5)


@case(Attention)
def with_sink_logits(model, random):
    parts = model.input(random.normal(size=(40, 160))).split(80, 40, 40)
    result = attention(model, parts, 20, sink_logits=model.weight(random.normal(size=4)))
    return Trial(result, chunks(40, [1, 21]), tolerance=1e-5)


@case(Attention)
def in_chunks_with_sink_logits_far_into_a_sequence(model, random):
    """The last token's context is split, and only one of the parts may count the sink."""
    parts = model.input(random.normal(size=(290, 48))).split(32, 8, 8)
    style = {"mask": "chunk", "window": 300, "sink_logits": model.weight(4 + random.normal(size=4))}
    return Trial(attention(model, parts, 8, **style), chunks(290, [289]), tolerance=1e-5)


@case(Attention, in_keys=[False, True])
def with_shorter_values(model, random, in_keys):
    queries, keys, values = model.input(random.normal(size=(40, 144))).split(80, 40, 24)
    parts = queries, keys, None if in_keys else values
    result = attention(model, parts, 20, value_size=12, values_in_keys=in_keys)
    return Trial(result, chunks(40, [1, 21]), tolerance=1e-5)


@case(
    Attention,
    sizes=[(40, 32, True), (20, 36, False)],
    mask=["causal", "indices"],
    cache=CACHE_FORMATS,
)
def long_with_other_values(model, random, sizes, mask, cache):
    size, value_size, in_keys = sizes
    widths = 14 * size, 2 * size, 2 * value_size
    queries, keys, values = model.input(random.normal(size=(560, sum(widths)))).split(*widths)
    listed = random.integers(-1, 560, (560, 450), np.int32)
    listed[:, 0] = np.arange(560)
    style = {"value_size": value_size, "values_in_keys": in_keys, "mask": mask}
    if mask == "indices":
        style["mask_input"] = model.tracer.emit(Input("mask", listed.shape[1], "i32"))
    result = attention(model, (queries, keys, None if in_keys else values), size, **style)
    batches = long_run(model, inputs={"mask": listed} if mask == "indices" else {})
    return Trial(result, batches, tolerance=1e-5, cache=cache)


@case(Attention)
def that_sees_nothing_gives_zeros(model, random):
    queries, *stored = model.input(random.normal(size=(3, 60))).split(20, 20, 20)
    listed = model.tracer.emit(Input("mask", 2, "i32"))
    result = attention(model, (queries, *stored), 20, mask="indices", mask_input=listed)
    batches = chunks(3, inputs={"mask": indices([[-1, -1], [2, 2**31 - 1], [-7, 3]])})
    return Trial(model.tracer.add(queries, result), batches, tolerance=0)


@case(Attention, sizes=[(256, None), (512, None), (576, 512)])
def with_wide_heads(model, random, sizes):
    size, latent = sizes
    queries, keys, values = model.input(random.normal(size=(20, 4 * size))).split(
        2 * size, size, size
    )
    parts = queries, keys, None if latent else values
    result = attention(model, parts, size, value_size=latent, values_in_keys=bool(latent))
    return Trial(result, chunks(20, [19]), tolerance=1e-5)


@case(Attention, ranks=[2])
def latent_with_its_one_key_on_each_rank(model, random, ranks):
    trace, x = model.tracer, model.input(random.normal(size=(20, 64)))
    queries = trace.linear(x, model.weight(random.normal(size=(4 * 40, 64)) / 8))
    _, keys = x.split(24, 40)
    style = {
        "value_size": 32,
        "values_in_keys": True,
        "sink_logits": model.weight(random.normal(size=4)),
    }
    attended = attention(model, (queries, keys, None), 40, **style)
    result = trace.linear(attended, model.weight(random.normal(size=(24, 4 * 32))))
    return Trial(result, chunks(20, [19]), tolerance=1e-5, ranks=ranks)


@case(Attention)
def on_the_cache_of_an_earlier_layer(model, random):
    queries, *stored = model.input(random.normal(size=(40, 160))).split(80, 40, 40)
    style = AttentionStyle(20, 0.2, window=19)
    slot = model.tracer.cache_slot(2, style)
    first = model.tracer.attention(queries, stored, style, slot)
    return Trial(model.tracer.attention(first, 2, style, slot), chunks(40, [1, 21]), 1e-5)


@case(Attention, window=[None, 19])
def from_the_output_rows_alone(model, random, window):
    queries, *stored = model.input(random.normal(size=(60, 160))).split(80, 40, 40)
    style = AttentionStyle(20, 0.2, window=window)
    slot = model.tracer.cache_slot(2, style)
    first = model.tracer.output_rows(model.tracer.attention(queries, stored, style, slot))
    # The first batch has no output row. The second has a run across the end of a page.
    start, rest = chunks(40, [5], out_rows=indices([7, 14, 15, 16, 17, 30, 39]))
    (table, *_), others = start.block_tables, indices([[1, 2, 3]])
    two_sequences = replace(
        one_sequence(range(40, 60)),
        row_starts=indices([0, 3, 20]),
        past_lens=indices([40, 0]),
        block_tables=(np.vstack([table, others]),),
        out_rows=indices([1, 2, 3, 19]),
    )
    return Trial(model.tracer.attention(first, 2, style, slot), [start, rest, two_sequences], 1e-5)


@case(Attention)
def across_to_a_source(model, random):
    trace, style = model.tracer, AttentionStyle(20, 0.2)
    slot = trace.cache_slot(2, style)
    stored = model.input(random.normal(size=(19, 80))).split(40, 40)
    model.programs["source"] = trace.program(trace.attention(None, stored, style, slot))
    queries, *own = model.input(random.normal(size=(30, 160))).split(80, 40, 40)
    mixed = trace.attention(queries, own, style, slot)
    result = trace.attention(mixed, 2, replace(style, mask="cross"), slot)
    source, *batches = chunks(30, [19, 20], source_lens=indices([19]))
    source = replace(source, source_lens=None, out_rows=indices([]))
    return Trial(result, batches, tolerance=1e-5, source=source)


@case(Convolve, taps=[None, 4])
def shift_and_taps(model, random, taps):
    x = model.input(random.normal(size=(30, 37)))
    op = Convolve(x, model.weight(random.normal(size=37 * taps)), taps) if taps else Convolve(x)
    return Trial(model.tracer.emit(op), chunks(30, [1, 3, 20, 21]), 1e-7, absolute=2e-6)


@case(Convolve, dilation=[1, 3])
def with_a_bias(model, random, dilation):
    x = model.input(random.normal(size=(30, 37)))
    weight, bias = (model.weight(random.normal(size=size)) for size in (37 * 3, 37))
    result = model.tracer.emit(Convolve(x, weight, 3, bias, dilation))
    return Trial(result, chunks(30, [1, 3, 20, 21]), 1e-7, absolute=2e-6)


@case(Convolve)
def wide_with_many_taps(model, random):
    """The CPU cuts the columns into tasks, and takes four taps at a time."""
    x = model.input(random.normal(size=(30, 1061)))
    weight = model.weight(0.3 * random.normal(size=1061 * 6))
    result = model.tracer.emit(Convolve(x, weight, 6))
    return Trial(result, chunks(30, [1, 3, 20, 21]), 1e-7, absolute=2e-6)


@case(Recurrence, key_size=[16, 272])
def delta_with_wide_heads(model, random, key_size):
    """The CPU takes 32 tokens and columns at a time, and copies the state of up to 256 keys."""
    tokens, heads, size = 70, 2, 72
    queries, keys = (model.input(0.05 * random.normal(size=(tokens, key_size))) for _ in range(2))
    values = model.input(random.normal(size=(tokens, heads * size)))
    decay, strength = (model.input(random.uniform(size=(tokens, heads))) for _ in range(2))
    result = model.tracer.emit(Recurrence(queries, keys, values, decay, key_size, size, strength))
    return Trial(result, chunks(tokens, [1, 3]))


@case(Recurrence, rule=["rwkv6", "rwkv7", "delta", "mamba2"])
def by_rule(model, random, rule):
    """Mamba-2 gets wide heads, and a chunk that torch has to cut."""
    tokens, size = (100, 84) if rule == "mamba2" else (30, 20)
    keys, gates = (48, 48) if "rwkv" in rule else (24, 4)
    widths = (keys, keys, 4 * size)
    inputs = [model.input(0.3 * random.normal(size=(tokens, width))) for width in widths]
    decay, given = model.input(random.uniform(size=(tokens, gates))), {}
    if rule != "rwkv6":
        given["strength"] = model.input(random.uniform(size=(tokens, gates)))
    if rule == "rwkv7":
        given["removal"] = model.input(0.3 * random.normal(size=(tokens, keys)))
    if rule in ("rwkv6", "mamba2"):
        given["bonus"] = model.weight(random.normal(size=gates))
    result = model.tracer.emit(Recurrence(*inputs, decay, 12, size, **given))
    return Trial(result, chunks(tokens, [1, 3, 20, 21]))


@case(SumGroups)
def of_heads(model, random):
    x = model.input(random.normal(size=(30, 5 * 12)))
    return Trial(model.tracer.emit(SumGroups(x, 12)), chunks(30, [1, 20]), 1e-6, absolute=2e-6)


def mixture(model, x, router, gate_up, down, function="silu", **options):
    routing, stacks = router.outputs(), (model.stack(gate_up), model.stack(down))
    return model.tracer.emit(MoE(x, *routing, *stacks, function, **options))


def experts(model, random, count, shape, format="f32"):
    return [model.weight(random.normal(size=shape), format) for _ in range(count)]


ROUTERS = {
    "softmax": {},
    "normalized": {"normalizes": True},
    "best in group": {"groups": 4, "top_groups": 2, "group_top_k": 1, "scale": 16.0},
    "sigmoid": {"scoring": "sigmoid", "normalizes": True, "scale": 2.5},
    "sigmoid groups": {"scoring": "sigmoid", "normalizes": True, "groups": 3, "top_groups": 2},
    "sqrt softplus": {"scoring": "sqrt_softplus", "normalizes": True, "epsilon": 0.5},
}


@case(Router, style=ROUTERS, logits=["plain", "biased", "tied"])
def choice(model, random, style, logits):
    """The ids show in what the experts make of the rows."""
    values = random.normal(size=(30, 12))
    if logits == "tied":
        values = np.sign(values)
    bias = model.weight(0.3 * random.normal(size=12)) if logits == "biased" else None
    router = model.tracer.record(Router(model.input(values), 3, bias=bias, **ROUTERS[style]))
    stacks = experts(model, random, 12, (16, 8)), experts(model, random, 12, (3, 8))
    mixed = mixture(model, model.input(0.5 * random.normal(size=(30, 8))), router, *stacks)
    return Trial(model.tracer.add(mixed, router.expert_weights), chunks(30, [1]), tolerance=1e-5)


@case(Router)
def with_given_ids_and_scales(model, random):
    ids, scales = model.input(random.integers(0, 12, (9, 3))), model.weight(random.normal(size=12))
    logits = model.input(random.normal(size=(9, 12)))
    router = model.tracer.record(
        Router(logits, 3, normalizes=True, expert_scales=scales, chosen=ids)
    )
    return Trial(router.expert_weights, chunks(9, [1]))


EXPERT_OPTIONS = {
    "no gate": {"gated": False, "function": "relu_squared"},
    "limit": {"limit": 4.0},
    "gpt-oss": {"limit": 4.0, "up_offset": 1.0, "function": "quick_gelu"},
    "weighs inputs": {"weighs_inputs": True},
}


@case(MoE, style=EXPERT_OPTIONS, ranks=[1, 2])
def with_options(model, random, style, ranks):
    options, rows = dict(EXPERT_OPTIONS[style]), 64 if style == "no gate" else 128
    if style in ("no gate", "gpt-oss"):
        options["gate_up_bias"] = model.stack(experts(model, random, 3, rows))
        options["down_bias"] = model.stack(experts(model, random, 3, 24))
    stacks = experts(model, random, 3, (rows, 40)), experts(model, random, 3, (24, 64))
    x, logits = model.input(random.normal(size=(12, 43))).split(40, 3)
    result = mixture(model, x, model.tracer.record(Router(logits, 2)), *stacks, **options)
    return Trial(result, chunks(12, [1]), tolerance=1e-5, ranks=ranks)


@case(MoE, format=["f32", "q4"], inner=[32, 21], function=["silu", "relu_squared"])
def reads_only_the_chosen_experts(model, random, format, inner, function):
    gate_up = experts(model, random, 5, (2 * inner, 40), format)
    down = experts(model, random, 5, (24, inner))
    down[3] = model.weight(np.full((24, inner), np.nan))
    logits = random.normal(size=(30, 5)) - 50 * (np.arange(5) == 3)
    router = model.tracer.record(Router(model.input(logits), 2))
    x = model.input(exact_in_int8(random, 30, 40))
    return Trial(mixture(model, x, router, gate_up, down, function), chunks(30, [1, 8]), 1e-5)


@case(MoE)
def with_quantized_down_weights_on_the_output_rows(model, random):
    """The tolerance is for the CPU's rounding of the inner activations to 8 bits."""
    gate_up, down = (experts(model, random, 3, shape, "q8") for shape in ((128, 40), (24, 64)))
    rows = model.input(np.hstack([exact_in_int8(random, 30, 40), random.normal(size=(30, 3))]))
    x, logits = model.tracer.output_rows(rows).split(40, 3)
    result = mixture(model, x, model.tracer.record(Router(logits, 2)), gate_up, down)
    return Trial(result, chunks(30, [1], out_rows=indices([4, 5, 29])), tolerance=0.02)


@case(MoE)
def with_members_of_their_own_formats_and_column_orders(model, random):
    def member(*parts):
        return model.in_parts(*((random_matrix(random, f, n, 256), o) for f, n, o in parts))

    order = random.permutation(256).astype(np.int32)
    gate_up = [
        member(("zero points", 32, order), ("zero points", 32, order[::-1].copy())),
        member(("bf16", 64, None)),
        member(("Q4_0", 64, order)),
    ]
    router = model.tracer.record(Router(model.input(random.normal(size=(30, 3))), 2))
    x = model.input(exact_in_any_order(random, 30, 256))
    result = mixture(model, x, router, gate_up, experts(model, random, 3, (24, 32)))
    return Trial(result, chunks(30, [1]), tolerance=1e-5)


@case(LoRA, rows=["tokens", "outputs"], is_chosen=[True, False])
def by_row(model, random, rows, is_chosen):
    def pair(rank):
        return tuple(model.weight(random.normal(size=s)) for s in ((rank, 40), (24, rank)))

    both = model.input(random.normal(size=(30, 64)))
    x, base = (both if rows == "tokens" else model.tracer.output_rows(both)).split(40, 24)
    result = model.tracer.emit(LoRA(x, base, (pair(3), None, pair(8))))
    adapters = random.integers(-1, 3, 30, np.int32) if is_chosen else None
    return Trial(result, chunks(30, [1, 8], adapters=adapters, out_rows=indices(range(1, 30, 2))))


@case(OutputRows, span=[1, 3])
def picked(model, random, span):
    result = model.tracer.output_rows(model.input(random.normal(size=(9, 37))), span)
    return Trial(result, chunks(9, out_rows=indices([0, 3, 6])), tolerance=0)


@case(OutputRows)
def interleaved(model, random):
    result = model.tracer.emit(OutputRows(model.input(random.normal(size=(9, 37))), 3, True))
    return Trial(result, chunks(9, out_rows=indices([0, 3, 6])), tolerance=0)


@case(MeanRows)
def of_two_sequences(model, random):
    result = model.tracer.mean_rows(model.input(random.normal(size=(9, 37))))
    ends = {"row_starts": indices([0, 4, 9]), "past_lens": indices([0, 0]), "block_tables": ()}
    wanted = ([0, 6], [0, 1, 2, 3, 5, 7])
    batches = [replace(one_sequence(range(9)), out_rows=indices(rows), **ends) for rows in wanted]
    return Trial(result, batches)


@case(AllReduce)
def after_an_mlp(model, random):
    up = model.tracer.linear(
        model.input(random.normal(size=(9, 40))), model.weight(random.normal(size=(96, 40)))
    )
    down, bias = model.weight(random.normal(size=(24, 96))), model.weight(random.normal(size=24))
    result = model.tracer.linear(model.tracer.activate(up, "relu"), down, bias)
    return Trial(result, chunks(9, [1]), ranks=2)


@case(AllGather)
def of_an_embedding_in_uneven_shares(model, random):
    table = model.weight(random.normal(size=(9, 96)), role="vocabulary")
    return Trial(model.tracer.embed(table), chunks(9, [1]), tolerance=0, ranks=2)
