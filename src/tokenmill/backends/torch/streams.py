"""Several residual streams and n-gram embeddings in plain torch."""

import torch

from tokenmill.backends.torch.plain import OPERATIONS
from tokenmill.backends.torch.run import Run
from tokenmill.ir.ops.mix_streams import MixStreams
from tokenmill.ir.ops.ngram_embed import NGramEmbed
from tokenmill.ir.ops.stream_gate import SMALLEST_SCORE, StreamGate
from tokenmill.ir.ops.stream_weights import StreamWeights


@OPERATIONS.runs(MixStreams)
def _mix_streams(run: Run, op: MixStreams) -> torch.Tensor:
    streams = run.read(op.x).unflatten(1, (-1, op.size))
    if op.weights is None:
        return streams.sum(dim=1).repeat(1, op.out_streams)
    weights = run.read(op.weights).unflatten(1, (-1, op.out_streams))
    return (weights.transpose(1, 2) @ streams).flatten(1)


@OPERATIONS.runs(StreamWeights)
def _stream_weights(run: Run, op: StreamWeights) -> torch.Tensor:
    vectors, parts = run.model.weights.vectors, run.read(op.logits).split(list(op.widths), dim=1)
    scaled = torch.cat([a * b for a, b in zip(parts, vectors[op.scales], strict=True)], dim=1)
    reads, *others = (scaled + vectors[op.bias]).split(list(op.widths), dim=1)
    reads = reads.sigmoid() + op.epsilon
    if not others:
        return reads
    writes, mixes = others
    mixes = mixes.unflatten(1, (op.streams, op.streams)).softmax(dim=2) + op.epsilon
    for axis in [1] + [2, 1] * (op.iterations - 1):
        mixes = mixes / (mixes.sum(dim=axis, keepdim=True) + op.epsilon)
    return torch.cat([reads, 2 * writes.sigmoid(), mixes.flatten(1)], dim=1)


@OPERATIONS.runs(StreamGate)
def _stream_gate(run: Run, op: StreamGate) -> torch.Tensor:
    products = (run.read(op.queries) * run.read(op.keys)).unflatten(1, (-1, op.size))
    scores = products.sum(dim=2) * op.size**-0.5
    return torch.sigmoid(scores.sign() * scores.abs().clamp(min=SMALLEST_SCORE).sqrt())


@OPERATIONS.runs(NGramEmbed)
def _ngram_embed(run: Run, op: NGramEmbed) -> torch.Tensor:
    tokens = run.inputs.batch.tokens

    def advance(state: torch.Tensor, rows: slice) -> torch.Tensor:
        """Gives each token's hashes, [token, n - 2]."""
        earlier, hashes = [int(token) + op.separator for token in state.tolist()], []
        for token in tokens[rows].tolist():
            mixed = token * op.multipliers[0]
            for before, multiplier in zip(earlier, op.multipliers[1:], strict=True):
                mixed ^= before * multiplier
                hashes.append(mixed)
            earlier = [token] * len(earlier) if token == op.separator else [token, *earlier[:-1]]
        state.copy_(state.new_tensor(earlier) - op.separator)
        return torch.tensor(hashes, device=state.device).view(-1, len(earlier))

    hashes = run.scan(op, advance).repeat_interleave(op.heads_per_order, dim=1)
    rows = (hashes % hashes.new_tensor(op.sizes) + hashes.new_tensor(op.starts)).flatten()
    out = rows.new_empty((len(rows), op.out.width // len(op.sizes)), dtype=torch.float32)
    for name in op.tables:
        (table,) = run.model.weights.matrices[name]
        is_inside = (rows >= 0) & (rows < table.rows)
        out[is_inside] = table.values(rows[is_inside]).float()
        rows = rows - table.rows
    return out.view(-1, op.out.width)
