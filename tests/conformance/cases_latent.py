"""The cases of the operations around latent attention."""

import numpy as np

from tests.conformance.cases import Trial, case, chunks, exact_in_any_order, exact_in_int8
from tests.support.formats import random_matrix
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.rope import Rope


@case(Concatenate)
def of_views(model, random):
    a, _, b = model.input(random.normal(size=(9, 40))).split(7, 3, 30)
    return Trial(model.tracer.emit(Concatenate(b, a)), chunks(9, [1]), tolerance=0)


@case(GroupedLinear, format=["f32", "Q4_0"], shape=[(3, 7, 5, 0), (2, 112, 64, 3)])
def by_head(model, random, format, shape):
    """The first shape has several groups in one of the CPU's tiles, and the second has slices."""
    groups, outputs, inputs, passed = shape
    heads = np.hstack(
        [exact_in_int8(random, 110 * groups, inputs), random.normal(size=(110 * groups, passed))]
    )
    weight = model.weight(random_matrix(random, format, groups * outputs, inputs))
    op = GroupedLinear(model.input(heads.reshape(110, -1)), weight, groups, passed)
    return Trial(model.tracer.emit(op), chunks(110, [1, 6]))


@case(GroupedLinear)
def with_parts_of_their_own_formats_and_column_orders(model, random):
    order = random.permutation(256).astype(np.int32)
    parts = [("zero points", 40, order), ("bf16", 9, None), ("Q4_0", 23, order[::-1].copy())]
    weight = model.in_parts(*((random_matrix(random, f, n, 256), o) for f, n, o in parts))
    x = model.tracer.output_rows(model.input(exact_in_any_order(random, 30, 3 * 256)))
    batches = chunks(30, [1], out_rows=indices(range(1, 30, 2)))
    return Trial(model.tracer.emit(GroupedLinear(x, weight, 3)), batches)


@case(Rope, neighbours=[False, True])
def within_a_head(model, random, neighbours):
    rotation = model.tracer.rotation(np.geomspace(1, 1e-4, 6).tolist(), 1.2)
    op = Rope(model.input(random.normal(size=(20, 3 * 35))), rotation, 35, neighbours, offset=21)
    return Trial(model.tracer.emit(op), chunks(20))
