"""Lowers the operations that read matrices: lookups, products, experts and adapters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenmill.backends.wgpu.batch_words import TOKEN_FIELDS
from tokenmill.backends.wgpu.builder import (
    OPERATIONS,
    THREADS,
    WORK_A_READ,
    Builder,
    Launch,
    groups_for,
)
from tokenmill.backends.wgpu.rows import activate, combine, copy, gate, mix_streams
from tokenmill.backends.wgpu.shaders import choice
from tokenmill.backends.wgpu.storage import Array, Piece
from tokenmill.ir.ops import RowSet, Value
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.router import Router

_TILE_OUTPUTS = 16
_TILE_ROWS = 8
_TILE_WORDS = 1 + _TILE_ROWS
_FIELD_OF_INDEX = {"tokens": "token", "positions": "position", "token_types": "token_type"}


class Product(NamedTuple):
    """x and `out` each have `parts` parts. product.wgsl says what they stand for."""

    out: Value
    x: Value
    pieces: Sequence[Piece]
    bias: Array | None = None
    parts: int = 1
    tiles: Value | None = None
    shares_x: bool = False
    """Whether all parts multiply the whole of x."""
    accumulates: bool = False
    needs: str | None = None


def multiply(build: Builder, product: Product) -> Value:
    for piece in product.pieces:
        launch = _product_launch(product, piece, _TILE_ROWS)
        if product.needs is None:  # Decoding one sequence would leave most of a tile empty.
            build.add(replace(_product_launch(product, piece, 1), needs="one row"))
        build.add(replace(launch, needs=product.needs or "several rows"))
    return product.out


def _product_launch(product: Product, piece: Piece, tile_rows: int) -> Launch:
    outputs, parts = product.pieces[-1].rows.stop, range(product.parts)
    if product.tiles is None:
        outputs //= product.parts
        parts = range(piece.rows.start // outputs, groups_for(piece.rows.stop, outputs))
    own_outputs = min(outputs, len(piece.rows))
    work = len(parts) * own_outputs * piece.layout.padded * (tile_rows + WORK_A_READ)
    numbers = {
        "first_member": piece.members.start,
        "members": len(piece.members),
        "choices": product.parts,
        "first_part": parts.start,
        "part_outputs": outputs,
        "x_step": 0 if product.shares_x else product.x.width // product.parts,
        "out_step": product.out.width // product.parts,
    }
    constants = {"TILE_ROWS": tile_rows, "TILE_WORDS": _TILE_WORDS}
    return Launch(
        sources=["weights", "product"],
        reads={"x": product.x, "bias": product.bias, "tiles": product.tiles, **piece.operands()},
        writes={"out": product.out},
        rows=product.out.rows,
        groups=(groups_for(own_outputs, _TILE_OUTPUTS), len(parts)),
        work=work,
        constants={**piece.constants(), **constants, "ACCUMULATES": product.accumulates},
        numbers=piece.numbers() | numbers,
        rows_per_group=tile_rows if product.tiles is None else 1,
    )


def _tiles_of(build: Builder, rows: RowSet, ids: Value | None) -> Value:
    """Groups the rows by their experts, or without `ids` by their adapters."""
    choices = 1 if ids is None else ids.width
    tiles = build.temporary(rows, choices * _TILE_WORDS, "i32")
    launch = Launch(
        sources=["tiles"],
        reads={"ids": ids},
        writes={"out": tiles},
        rows=rows,
        groups=(groups_for(choices), 1),
        work=WORK_A_READ * THREADS * choices * choices,
        constants={"TILE_WORDS": _TILE_WORDS},
        numbers={"choices": choices},
    )
    build.add(launch)
    return tiles


def look_up(
    build: Builder,
    out: Value,
    table: str,
    ids: Value | None = None,
    field: str = "token",
    offset: int = 0,
    stand_in: int = -1,
) -> None:
    """Each token's row of the table, by a field of the batch, or its rows by `ids`."""
    numbers = {"field": TOKEN_FIELDS.index(field), "offset": offset, "stand_in": stand_in}
    for piece in build.storage.pieces(table):
        launch = Launch(
            sources=["weights", "lookup"],
            reads={"ids": ids, **piece.operands()},
            writes={"out": out},
            rows="tokens",
            groups=(groups_for(piece.layout.columns, 4 * THREADS), 1 if ids is None else ids.width),
            work=WORK_A_READ * out.width,
            constants=piece.constants(),
            numbers={**piece.numbers(), **numbers},
        )
        build.add(launch)


@OPERATIONS.runs(Embed, "stand_in")
def _embed(build: Builder, op: Embed) -> None:
    if op.table is not None:
        stand_in = -1 if op.stand_in is None else op.stand_in
        look_up(build, op.out, op.table, None, _FIELD_OF_INDEX[op.index], op.offset, stand_in)
    if not _takes_features(op):
        return
    if build.features is None:
        embeds = (other for other in build.program.ops if isinstance(other, Embed))
        widest = max(other.width for other in embeds if _takes_features(other))
        buffer = build.storage.zeros(4 * widest * build.most_rows["tokens"])
        build.features = Array(buffer, "f32", widest)
    launch = Launch(
        sources=["features"],
        reads={"features": build.features._replace(width=op.width)},
        writes={"out": op.out},
        rows="tokens",
        groups=(groups_for(op.width), 1),
        work=WORK_A_READ * op.width,
        numbers={"width": op.width},
        needs="features",
    )
    build.add(launch)


def _takes_features(op: Embed) -> bool:
    return op.index == "tokens" and op.stand_in is None


@OPERATIONS.runs(Linear, "epilogue")
def _linear(build: Builder, op: Linear) -> None:
    storage, rows = build.storage, op.out.rows
    out = build.temporary(rows, storage.specs[op.weight].rows) if op.has_epilogue else op.out
    multiply(build, Product(out, op.x, storage.pieces(op.weight), storage.floats(op.bias)))
    if op.has_epilogue:
        activated = op.out if op.residual is None else build.temporary(rows, op.out.width)
        (gate if op.gated else activate)(build, activated, out, op.function)
        if op.residual is not None:
            combine(build, op.out, "add", activated, op.residual)


@OPERATIONS.runs(Router, "sqrt_softplus", "expert_scales", "chosen")
def _router(build: Builder, op: Router) -> None:
    experts = op.logits.width
    launch = Launch(
        sources=["functions", "reduce", "router"],
        reads={
            "logits": op.logits,
            "bias": build.storage.floats(op.bias),
            "expert_scales": build.storage.floats(op.expert_scales),
            "chosen": op.chosen,
        },
        writes={"ids": op.expert_ids, "weights": op.expert_weights},
        rows=op.out.rows,
        groups=(1, 1),
        work=experts * experts,
        constants={
            **choice("SCORING", ("softmax", "sigmoid", "sqrt_softplus"), op.scoring),
            "EXPERTS": experts,
            "GROUPS": op.groups,
            "TOP_K": op.top_k,
            "NORMALIZES": op.normalizes,
        },
        numbers={
            "top_groups": op.top_groups,
            "group_top_k": op.group_top_k,
            "epsilon": float(op.epsilon),
            "scale": float(op.scale),
        },
    )
    build.add(launch)


@OPERATIONS.runs(MoE, "no_gate", "limit", "up_offset", "biases", "weighs_inputs")
def _moe(build: Builder, op: MoE) -> None:
    """A row has a part for each of its experts, which are summed in the order of its choices."""
    storage, tiles = build.storage, _tiles_of(build, op.out.rows, op.expert_ids)

    def by_choice(width: int) -> Value:
        return build.temporary(op.out.rows, op.top_k * width)

    def project(x: Value, stack: str, bias: str | None) -> Value:
        out, pieces = by_choice(storage.specs[stack].rows), storage.pieces(stack)
        product = Product(out, x, pieces, storage.floats(bias), op.top_k, tiles, x is op.x)
        return multiply(build, product)

    both = project(op.x, op.gate_up, op.gate_up_bias)
    if op.weighs_inputs:
        weighed = by_choice(storage.specs[op.gate_up].rows)
        both = combine(build, weighed, "multiply", both, op.expert_weights)
    inner = by_choice(storage.specs[op.down].columns or 0)
    if op.gated:
        gate(build, inner, both, op.function, op.limit, op.up_offset, op.top_k)
    else:
        activate(build, inner, both, op.function)
    results = project(inner, op.down, op.down_bias)
    weights = None if op.weighs_inputs else op.expert_weights
    mix_streams(build, op.out, results, weights, op.out.width)


@OPERATIONS.runs(LoRA)
def _lora(build: Builder, op: LoRA) -> None:
    """Each adapter is the member of a stack that has its number."""
    copy(build, op.out, op.base)
    tiles = _tiles_of(build, op.out.rows, None)
    for adapter, pair in enumerate(op.adapters):
        if pair is None:
            continue
        member, needs = range(adapter, adapter + 1), f"adapter {adapter}"
        down, up = ([replace(p, members=member) for p in build.storage.pieces(n)] for n in pair)
        low = build.temporary(op.out.rows, build.storage.specs[pair[0]].rows)
        multiply(build, Product(low, op.x, down, tiles=tiles, needs=needs))
        multiply(build, Product(op.out, low, up, tiles=tiles, accumulates=True, needs=needs))
