import pytest

from tests.support.devices import OTHER_DEVICES, REAL, is_webgpu
from tokenmill.native import _native

INSTRUCTION_SETS = [] if REAL else _native.supported_instruction_sets()
# One for each of the GPUs' layouts and kinds of group. Emulators are too slow for all.
EMULATED_FORMATS = {"f32", "bf16", "f16", "Q4_0", "Q4_K", "Q6_K", "IQ4_NL", "e4m3", "e5m2"}
EMULATED_FORMATS |= {"zero points", "three bits", "q4", "q8"}
# Triton's interpreter takes minutes over these. The cases that always run reach every kernel.
SLOW_IN_TRITON = {"test_attention", "test_styles_of_attention", "test_logits"}
SLOW_IN_TRITON |= {"test_mixed_batches_and_pages_from_a_tier", "test_trees_of_drafts"}
SLOW_IN_TRITON |= {"test_a_tree_and_the_step_after_it"}
ALWAYS_RUN = {
    "test_a_tree_and_the_step_after_it[triton-f16-10]",
    "test_attention[triton-f16-1-1-6]",
    "test_logits[llama-triton]",
}


@pytest.fixture(params=INSTRUCTION_SETS + OTHER_DEVICES)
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
    return is_triton and item.originalname in SLOW_IN_TRITON and item.name not in ALWAYS_RUN


def _applies(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    device = parameters.get("device")
    if item.path.parent.name != "conformance" or device not in OTHER_DEVICES:
        return True
    if item.get_closest_marker("cpu_only"):
        return False
    if is_webgpu(device) and (
        item.get_closest_marker("beyond_webgpu") or parameters.get("cache") == "q8"
    ):
        return False
    is_emulated = not REAL and device != "torch-cpu"
    return not is_emulated or parameters.get("format", "f32") in EMULATED_FORMATS
