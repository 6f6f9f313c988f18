"""A small program with every operation of one rank."""

from tests.support.random_weights import plan_of
from tokenmill.ir.ops.attention import Attention, AttentionStyle, DistanceBias
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.clamp import Clamp
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.mix_streams import MixStreams
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.ngram_embed import NGramEmbed
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.router import Router
from tokenmill.ir.ops.stream_gate import StreamGate
from tokenmill.ir.ops.stream_weights import StreamWeights
from tokenmill.ir.ops.sum_groups import SumGroups
from tokenmill.ir.tracer import Tracer


def plan_with_every_operation(for_package=False):
    """A package has no named inputs, and embeds every token that it can sample."""
    trace = Tracer()

    def weight(rows, columns=None, members=None):
        return trace.weight({f"{len(trace.weights)}.{{}}": rows}, columns, members=members)

    x = trace.embed(weight(32 if for_package else 8, 32))
    if not for_package:
        x = trace.add(x, trace.emit(Input("x", 32)))
    x = trace.add(trace.norm(x, 16, 1e-5, weight=weight(16)), trace.constant(weight(32)))
    x = trace.gate(trace.scale(trace.linear(x, weight(64, 32), weight(64)), 2))
    x = trace.rope(x, trace.rotation([1.0, 0.1]), 16)
    style = AttentionStyle(16, 0.25, window=3, distance_bias=DistanceBias(weight(4), (0, 1, 0)))
    x = trace.attention(x, x.split(16, 16), style, trace.cache_slot(1, style))
    x = trace.emit(Convolve(x, weight(96), 3))
    x = trace.activate(trace.emit(Recurrence(x, x, x, x, 16, 16, bonus=weight(32))), "tanh")
    router = trace.record(Router(x.split(4, 28)[0], 2, bias=weight(4), groups=2))
    stacks = weight(64, 32, members=4), weight(32, 32, members=4)
    x = trace.emit(MoE(x, router.expert_ids, router.expert_weights, *stacks))
    biases = {"gate_up_bias": weight(64, members=4), "down_bias": weight(32, members=4)}
    x = trace.emit(MoE(x, *router.outputs(), *stacks, limit=2.0, up_offset=1.0, **biases))
    latent = AttentionStyle(16, 0.25, "indices", sink_logits=weight(2), values_in_keys=True)
    keys = trace.emit(SumGroups(trace.emit(Clamp(x, 3.0)), 2))
    queries = trace.multiply(x, trace.emit(PositionScale(2, 0.1)))
    x = trace.emit(Attention(queries, keys, None, 1, latent, mask_input=router.expert_ids))
    x = trace.emit(LoRA(x, x, (None, (weight(4, 32), weight(32, 4)))))
    x = trace.emit(GroupedLinear(trace.emit(Concatenate(x, keys)), weight(24, 20), 2, passed=4))
    x = compressed_attention(trace, weight, trace.activate(x, "tanh"))
    x = residual_streams(trace, weight, x)
    trace.mean_rows(x)
    return plan_of(trace, x)


def compressed_attention(trace, weight, x):
    keys = trace.emit(Compress(x, 2, x, weight(2, 32), overlaps=True))
    places = trace.emit(Indexer(x, keys, x.split(2, 30)[0], top_k=1, stride=2))
    near = BlockAttention(x, keys, 0.25, window=3, sink_logits=weight(2), is_continued=True)
    return trace.emit(BlockAttention(x, keys, 0.25, 2, places=places, earlier=trace.emit(near)))


def residual_streams(trace, weight, x):
    hashed = trace.emit(NGramEmbed((weight(5, 16), weight(6, 16)), (3, 5, 7), (0, 4), (4, 7), 2))
    x = trace.multiply(x, trace.emit(StreamGate(x, hashed, 16)))
    mixes = trace.emit(StreamWeights(x.split(8, 24)[0], 2, weight(3), weight(8), 1e-6))
    return trace.emit(MixStreams(x, 16, 2, mixes.split(4, 4)[1]))
