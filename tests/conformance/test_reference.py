"""The reference back end's experts, masks and positions, against transformers' own modules."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from transformers import masking_utils as masks
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as deepseek_v2
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek_v3
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl

from tests.conformance.cases import attention, chunks, mixture
from tests.support.executors import ArrayModel, relative_error
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.router import Router
from tokenmill.ir.tracer import Tracer

ROWS = 40
PLACES = torch.arange(ROWS)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return ArrayModel(Tracer())


def assert_gives(model, result, expected, cuts=(), **inputs):
    executor = model.load(result, "reference")
    inputs = {name: values.int().numpy() for name, values in inputs.items()}
    actual = np.vstack([executor.forward(own) for own in chunks(ROWS, cuts, inputs=inputs)])
    assert relative_error(actual, expected.numpy()) < 1e-5


SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_experts_per_tok": 3}
GROUPED = SIZES | {"moe_intermediate_size": 8, "n_routed_experts": 12, "n_group": 4}
GROUPED |= {"topk_group": 2, "routed_scaling_factor": 2.5}
GROUPS = {"groups": 4, "top_groups": 2, "scale": 2.5}
MIXTURES = {
    "mixtral": (
        lambda: mixtral.MixtralSparseMoeBlock(
            transformers.MixtralConfig(**SIZES, intermediate_size=8, num_local_experts=12)
        ),
        {"normalizes": True},
    ),
    "deepseek_v2": (
        lambda: deepseek_v2.DeepseekV2Moe(
            transformers.DeepseekV2Config(**GROUPED, topk_method="group_limited_greedy")
        ),
        GROUPS | {"group_top_k": 1},
    ),
    "deepseek_v3": (
        lambda: deepseek_v3.DeepseekV3MoE(transformers.DeepseekV3Config(**GROUPED)),
        GROUPS | {"scoring": "sigmoid", "normalizes": True},
    ),
}


@pytest.mark.parametrize("name", MIXTURES)
@torch.no_grad()
def test_router_and_experts(model, name):
    make, style = MIXTURES[name]
    block, rows = make().eval(), torch.randn(ROWS, 16)
    for tensor in block.state_dict().values():
        tensor.normal_(0, 0.3)
    _, weights, ids = block.gate(rows)
    expected = block.experts(rows, ids, weights)

    x, bias = model.input(rows.numpy()), getattr(block.gate, "e_score_correction_bias", None)
    logits = model.tracer.linear(x, model.weight(block.gate.weight.numpy()))
    bias = None if bias is None else model.weight(bias.numpy())
    router = model.tracer.record(Router(logits, 3, bias=bias, **style))
    stacks = (block.experts.gate_up_proj.numpy(), block.experts.down_proj.numpy())
    result = mixture(model, x, router, *(list(map(model.weight, stack)) for stack in stacks))
    assert_gives(model, result, expected)


def test_ties_go_to_the_lower_expert_and_group(model):
    logits = model.input(np.array([[0, 0, 1, 1, 0, 0, 1, 1, 1, 1], [1] * 10]))
    router = model.tracer.record(Router(logits, 3, groups=5, top_groups=2))
    model.programs["main"] = model.tracer.program(router.expert_ids)
    ids = model.load(router.expert_ids, "reference").forward(*chunks(2))
    assert ids.tolist() == [[2, 3, 6], [0, 1, 2]]


def heads(count, size):
    """[row, head, size], which the cache's half floats hold exactly."""
    return torch.randn(ROWS, count, size).half().float()


def as_inputs(model, *tensors):
    return [model.input(tensor.flatten(1).numpy()) for tensor in tensors]


def attended(queries, keys, values, is_seen, sinks=None, bias=0):
    """By gpt-oss's eager attention, which is the usual one where no sink has any weight."""
    sinks = torch.full((queries.shape[1],), -torch.inf) if sinks is None else sinks
    groups = queries.shape[1] // keys.shape[1]
    module = SimpleNamespace(num_key_value_groups=groups, sinks=sinks, training=False)
    by_head = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    mask = torch.where(is_seen, bias, -torch.inf)
    out, _ = gpt_oss.eager_attention_forward(module, *by_head, mask, queries.shape[2] ** -0.5)
    return out[0].flatten(1)


def seen_by(function):
    return function(0, 0, PLACES[:, None], PLACES[None])


CAUSAL = seen_by(masks.causal_mask_function)


@pytest.mark.parametrize(
    ("style", "function", "cuts"),
    [
        ({"window": 7}, masks.sliding_window_causal_mask_function(7), [1, 21]),
        ({"mask": "bidirectional"}, masks.bidirectional_mask_function, []),
        # transformers counts the places to one side, and we count the query's own too.
        (
            {"mask": "bidirectional", "window": 8},
            masks.sliding_window_bidirectional_mask_function(7),
            [],
        ),
        (
            {"mask": "chunk", "window": 9},
            masks.chunked_causal_mask_function(9, torch.zeros(1, dtype=int)),
            [1, 21],
        ),
    ],
    ids=["window", "bidirectional", "bidirectional window", "chunk"],
)
def test_masks(model, style, function, cuts):
    parts = heads(4, 8), heads(2, 8), heads(2, 8)
    result = attention(model, as_inputs(model, *parts), 8, **style)
    assert_gives(model, result, attended(*parts, seen_by(function)), cuts)


def with_mask_input(model, parts, given, **style):
    mask_input = model.tracer.emit(Input("mask", given.shape[1], "i32"))
    return attention(model, as_inputs(model, *parts), 8, mask_input=mask_input, **style)


def test_spans_see_their_later_rows_and_a_window_of_the_earlier(model):
    images = torch.full((ROWS,), -1)
    for number, (first, end) in enumerate([(3, 14), (15, 18), (30, 40)]):
        images[first:end] = number
    ahead = masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(images[None]))
    parts = heads(4, 8), heads(2, 8), heads(2, 8)
    expected = attended(*parts, seen_by(masks.and_masks(ahead, masks.sliding_window_overlay(7))))

    rows = torch.cat(parts, dim=1).flatten(1).numpy()
    result = attention(model, model.input(rows).split(32, 16, 16), 8, mask="spans", window=7)
    tokens = torch.where(images < 0, PLACES, -1 - PLACES).int().numpy()
    executor = model.load(result, "reference")
    batches = chunks(ROWS, [14, 21], tokens=tokens, features=rows)
    assert relative_error(np.vstack(list(map(executor.forward, batches))), expected.numpy()) < 1e-5


def test_a_node_of_a_tree_gives_what_its_path_gives_as_a_line(model):
    trunk, slopes = 30, torch.tensor([0.5, 0.1, 0.01, 0.0])
    ancestors = [[], [], [30], [31], [30, 32], [31, 33], [31], [30, 32, 34], [], [38]]
    given = torch.full((ROWS, 4), -1)
    given[:, 0] = PLACES.clamp(max=trunk)
    parts = heads(4, 8), heads(2, 8), heads(2, 8)
    expected = []
    for place, own in enumerate([[]] * trunk + ancestors):
        given[place, 1 : 1 + len(own)] = torch.tensor(own)
        path = [*range(min(place, trunk)), *own, place]
        size = len(path)
        alibi = slopes[:, None, None] * (PLACES[:size] - PLACES[:size, None])
        line = attended(*(part[path] for part in parts), CAUSAL[:size, :size], bias=alibi)
        expected.append(line[-1])
    result = with_mask_input(model, parts, given, mask="tree", slopes=tuple(slopes.tolist()))
    assert_gives(model, result, torch.stack(expected), [21, 33], mask=given)


def test_chosen_indices(model):
    scores = torch.rand(ROWS, ROWS).masked_fill(~CAUSAL, -1)
    chosen = scores.topk(6).indices  # The first rows must choose later places too.
    is_seen = torch.zeros_like(CAUSAL).scatter(1, chosen, True) & CAUSAL
    parts = heads(4, 8), heads(2, 8), heads(2, 8)
    result = with_mask_input(model, parts, chosen, mask="indices")
    assert_gives(model, result, attended(*parts, is_seen), [1, 21], mask=chosen)


def test_sink_logits(model):
    parts, sinks = (heads(4, 8), heads(2, 8), heads(2, 8)), 2 * torch.randn(4)
    result = attention(model, as_inputs(model, *parts), 8, sink_logits=model.weight(sinks.numpy()))
    assert_gives(model, result, attended(*parts, CAUSAL, sinks), [1, 21])


@pytest.mark.parametrize("size", [5, 12])
def test_values_of_another_size(model, size):
    parts = heads(4, 8), heads(2, 8), heads(2, size)
    result = attention(model, as_inputs(model, *parts), 8, value_size=size)
    assert_gives(model, result, attended(*parts, CAUSAL), [1, 21])


def test_values_within_the_keys_take_no_room(model):
    queries, keys = heads(4, 8), heads(1, 8)
    parts = *as_inputs(model, queries, keys), None
    result = attention(model, parts, 8, value_size=6, values_in_keys=True)
    assert_gives(model, result, attended(queries, keys, keys[..., :6], CAUSAL), [1, 21])
    assert model.load(result, "reference").export_page(0, 0).nbytes == 16 * 8 * 4


def test_a_cache_that_another_layer_wrote(model):
    first, second, *stored = heads(4, 8), heads(6, 8), heads(2, 8), heads(2, 8)
    style = AttentionStyle(8, 8**-0.5)
    slot = model.tracer.cache_slot(2, style)
    model.tracer.attention(*as_inputs(model, first), as_inputs(model, *stored), style, slot)
    result = model.tracer.attention(*as_inputs(model, second), 2, style, slot)
    assert_gives(model, result, attended(second, *stored, CAUSAL), [1, 21])


def test_positions_on_three_axes(model):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLTextConfig(
        hidden_size=32, num_attention_heads=2, rope_parameters=rope
    )
    rotary, positions = qwen2_vl.Qwen2VLRotaryEmbedding(config), torch.randint(99, (ROWS, 3))
    queries = heads(2, 16)
    cosines, sines = rotary(queries, positions.T[:, None])
    expected = queries * cosines[0, :, None] + qwen2_vl.rotate_half(queries) * sines[0, :, None]

    given, axes = model.tracer.emit(Input("positions", 3, "i32")), (0, 0, 1, 1, 1, 2, 2, 2)
    rotation = model.tracer.emit(Rotation(tuple(rotary.inv_freq.tolist()), 1.0, given, axes))
    result = model.tracer.rope(*as_inputs(model, queries), rotation, 16)
    assert_gives(model, result, expected.flatten(1), [21], positions=positions)
