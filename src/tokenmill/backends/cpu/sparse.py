"""Lowers compressed and sparse attention, which native/ops/sparse.cpp runs."""

from tokenmill.backends.cpu.lowering import OPERATIONS
from tokenmill.backends.cpu.program_writer import ProgramWriter
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.indexer import Indexer


@OPERATIONS.runs(Indexer, "lists_blocks")
def _indexer(writer: ProgramWriter, op: Indexer) -> None:
    writer.instruction(
        "indexer", op, top_k=op.top_k, stride=op.stride, lists_blocks=op.lists_blocks
    )


@OPERATIONS.runs(BlockAttention)
def _block_attention(writer: ProgramWriter, op: BlockAttention) -> None:
    writer.instruction(
        "block_attention",
        op,
        scale=float(op.scale),
        stride=op.stride,
        window=op.window or 0,
        sink_logits=writer.vector(op.sink_logits),
        is_continued=op.is_continued,
    )


@OPERATIONS.runs(Compress)
def _compress(writer: ProgramWriter, op: Compress) -> None:
    bias = None if op.bias is None else writer.stack(op.bias)
    writer.instruction("compress", op, stride=op.stride, bias=bias, overlaps=op.overlaps)
