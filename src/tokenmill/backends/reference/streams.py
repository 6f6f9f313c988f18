"""Several residual streams, and the n-gram embeddings that are added to them."""

import numpy as np

from tokenmill.backends.reference.formulas import OPERATIONS, sigmoid
from tokenmill.backends.reference.run import Array, Run, softmax
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops.mix_streams import MixStreams
from tokenmill.ir.ops.ngram_embed import NGramEmbed
from tokenmill.ir.ops.stream_gate import SMALLEST_SCORE, StreamGate
from tokenmill.ir.ops.stream_weights import StreamWeights


@OPERATIONS.runs(MixStreams)
def _mix_streams(run: Run, op: MixStreams) -> Array:
    streams = run.read(op.x).reshape(-1, op.x.width // op.size, op.size)
    shape = (*streams.shape[:2], op.out_streams)
    weights = np.ones(shape) if op.weights is None else run.read(op.weights).reshape(shape)
    return np.asarray(weights.transpose(0, 2, 1) @ streams).reshape(-1, op.out.width)


@OPERATIONS.runs(StreamWeights)
def _stream_weights(run: Run, op: StreamWeights) -> Array:
    count = op.streams
    logits = run.read(op.logits) * np.repeat(run.weights[op.scales], op.widths)
    logits += run.weights[op.bias]
    reads = sigmoid(logits[:, :count]) + op.epsilon
    if len(op.widths) == 1:
        return reads
    mixes = softmax(logits[:, 2 * count :].reshape(-1, count, count)) + op.epsilon
    for axis in [1] + [2, 1] * (op.iterations - 1):
        mixes = mixes / (mixes.sum(axis=axis, keepdims=True) + op.epsilon)
    writes = 2 * sigmoid(logits[:, count : 2 * count])
    return np.hstack([reads, writes, mixes.reshape(-1, count * count)])


@OPERATIONS.runs(StreamGate)
def _stream_gate(run: Run, op: StreamGate) -> Array:
    products = (run.read(op.queries) * run.read(op.keys)).reshape(-1, op.out.width, op.size)
    scores = products.sum(axis=2) / np.sqrt(op.size)
    return sigmoid(np.sign(scores) * np.sqrt(np.maximum(abs(scores), SMALLEST_SCORE)))


@OPERATIONS.runs(NGramEmbed)
def _ngram_embed(run: Run, op: NGramEmbed) -> Array:
    table = np.vstack([run.weights[name] for name in op.tables])

    def step(earlier: F32, row: int) -> Array:
        tokens = np.append(run.batch.tokens[row], earlier.astype(np.int64) + op.separator)
        earlier[:] = 0 if tokens[0] == op.separator else tokens[:-1] - op.separator
        hashes = np.bitwise_xor.accumulate(tokens * np.array(op.multipliers))[1:]
        rows: Array = hashes.repeat(op.heads_per_order) % np.array(op.sizes) + np.array(op.starts)
        return np.asarray(table[rows]).ravel()

    return run.scan(op, step)
