import pytest

from tests.support.devices import HALF_DEVICE, KERNEL_DEVICE, OTHER_DEVICES, REAL, is_webgpu
from tokenmill.ir.ops.all_gather import AllGather
from tokenmill.ir.ops.all_reduce import AllReduce
from tokenmill.native import _native

INSTRUCTION_SETS = [] if REAL else _native.supported_instruction_sets()
# One for each of the GPUs' layouts and kinds of group. Emulators are too slow for all.
EMULATED_FORMATS = {"f32", "bf16", "f16", "Q4_0", "Q4_K", "Q6_K", "IQ2_XS", "e4m3", "e5m2"}
EMULATED_FORMATS |= {"zero points", "three bits", "Q8_0", "q4", "q8"}
# Triton's interpreter takes minutes over these. The cases that always run reach every kernel.
SLOW_IN_TRITON = {"long_causal", "long_styled", "test_logits"}
SLOW_IN_TRITON |= {"long_with_other_values", "in_chunks_with_sink_logits_far_into_a_sequence"}
SLOW_IN_TRITON |= {"with_sink_logits", "with_wide_heads", "with_spans", "for_sparse_attention"}
SLOW_IN_TRITON |= {"with_a_window_in_both_directions", "300", "test_encoders_on_torch"}
SLOW_IN_TRITON |= {"Router", "reads_only_the_chosen_experts", "with_options"}
SLOW_IN_TRITON |= {"test_mixed_batches_and_pages_from_a_tier", "test_trees_of_drafts"}
SLOW_IN_TRITON |= {"test_a_tree_and_the_step_after_it"}
# Only these have weights that plain torch multiplies in a half type.
ROUNDED_OPERATIONS = {"Linear", "Gate", "GroupedLinear", "MoE", "NGramEmbed"}
ALWAYS_RUN = {
    "test_a_tree_and_the_step_after_it[triton-f16-10]",
    "test_operation[triton-Attention-long_causal-(1, 1, 6)-f16]",
    "test_operation[triton-MoE-reads_only_the_chosen_experts-q4-32-silu]",
    "test_logits[llama-triton]",
}


@pytest.fixture(params=INSTRUCTION_SETS + OTHER_DEVICES + ([] if REAL else [HALF_DEVICE]))
def device(request, monkeypatch):
    """Every instruction set of the CPU, and every other back end."""
    if request.param not in INSTRUCTION_SETS:
        return request.param
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return "cpu"


@pytest.hookimpl(tryfirst=True)  # Ahead of -m.
def pytest_collection_modifyitems(items):
    items[:] = filter(_applies, items)
    for item in filter(_is_slow_when_emulated, items):
        item.add_marker(pytest.mark.slow)


def _is_slow_when_emulated(item):
    is_triton = "triton" in item.name and item.path.parent.name == "conformance"
    names = {item.originalname, *item.name.removesuffix("]").split("-")}
    if f"[{HALF_DEVICE}-" in item.name and item.originalname != "test_logits_in_half_precision":
        return not names & ROUNDED_OPERATIONS
    return is_triton and names & SLOW_IN_TRITON and item.name not in ALWAYS_RUN


def _applies(item):
    if item.path.name == "test_kernels.py" and item.path.parent.name == "conformance":
        return KERNEL_DEVICE.startswith(("triton", "cuda", "rocm"))
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    device = parameters.get("device")
    if item.path.parent.name != "conformance" or device not in (*OTHER_DEVICES, HALF_DEVICE):
        return True
    if item.get_closest_marker("cpu_only"):
        return False
    if parameters.get("cache") in ("q16", "q4"):  # test_operation checks that they are refused.
        return False
    if is_webgpu(device) and parameters.get("cache") == "q8":
        return False
    if case := parameters.get("case"):
        if REAL and case.op in (AllReduce, AllGather):  # NCCL wants a card for each rank.
            return False
        parameters = case.parameters
        # Triton's interpreter runs one rank's kernels at a time, which takes too long.
        if parameters.get("ranks", 1) > 1 and (REAL or device == "triton"):
            return False
    is_emulated = not REAL and device not in ("torch-cpu", HALF_DEVICE)
    return not is_emulated or parameters.get("format", "f32") in EMULATED_FORMATS
