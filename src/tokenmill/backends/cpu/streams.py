"""Lowers the operations on several residual streams, which native/ops/streams.cpp runs."""

from tokenmill.backends.cpu.lowering import OPERATIONS
from tokenmill.backends.cpu.program_writer import ProgramWriter
from tokenmill.ir.ops.mix_streams import MixStreams
from tokenmill.ir.ops.ngram_embed import NGramEmbed
from tokenmill.ir.ops.stream_gate import SMALLEST_SCORE, StreamGate
from tokenmill.ir.ops.stream_weights import StreamWeights


@OPERATIONS.runs(MixStreams)
def _mix_streams(writer: ProgramWriter, op: MixStreams) -> None:
    writer.instruction("mix_streams", op, size=op.size)


@OPERATIONS.runs(StreamWeights)
def _stream_weights(writer: ProgramWriter, op: StreamWeights) -> None:
    writer.instruction(
        "stream_weights",
        op,
        streams=op.streams,
        scales=writer.vector(op.scales),
        bias=writer.vector(op.bias),
        epsilon=float(op.epsilon),
        iterations=op.iterations,
    )


@OPERATIONS.runs(StreamGate)
def _stream_gate(writer: ProgramWriter, op: StreamGate) -> None:
    writer.instruction("stream_gate", op, smallest_score=SMALLEST_SCORE)


@OPERATIONS.runs(NGramEmbed)
def _ngram_embed(writer: ProgramWriter, op: NGramEmbed) -> None:
    writer.instruction(
        "ngram_embed",
        op,
        tables=[writer.stack(table) for table in op.tables],
        multipliers=list(op.multipliers),
        starts=list(op.starts),
        sizes=list(op.sizes),
        separator=op.separator,
    )
