"""Every tensor type of GGUF, beside llama.cpp's own reading of it."""

import sys

import numpy as np
import pytest

from benchmarks import llama_cpp
from tests.support import gguf_files
from tests.support.checkpoints import WIDE, make_checkpoint
from tests.support.gguf_files import package_weights, rewrite
from tests.support.peers import llama_tool, newest_gguf, run
from tests.support.quantized import to_modelopt
from tests.support.stored import MULTILINGUAL, assert_runs_as_stored, float_weights
from tokenmill.backends.cpu.packing import packed_size
from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.quant.formats import numpy_type

# The bits of a weight in memory, where they are more than in the file. docs/formats.md lists them.
GROWN = {"IQ1_S": 1.6875, "IQ1_M": 1.8125, "IQ2_XXS": 2.1875, "IQ2_XS": 2.4375, "IQ3_XXS": 3.1875}
# The tool takes seconds to prepare each of these, and most need an importance matrix.
SEARCHED = [*GROWN, "IQ2_S", "IQ3_S"]
# The tool is too old for these, or makes them only of experts.
BY_THE_PACKAGE = ["MXFP4", "Q2_0"]
BY_THE_TOOL = [name for name in BLOCK_TYPES if name not in (*SEARCHED, *BY_THE_PACKAGE, "NVFP4")]


@pytest.fixture(autouse=True)
def gguf(monkeypatch):
    monkeypatch.setattr(gguf_files, "gguf", newest_gguf())
    return newest_gguf()


@pytest.fixture(scope="module")
def importance(floats):
    text, path = floats.with_name("text"), floats.with_name("importance.gguf")
    text.write_text(MULTILINGUAL * 2, "utf-8")
    llama_tool("llama-imatrix", "-m", floats, "-f", text, "-o", path, "-c", 64, "-t", 1)
    return path


def assert_runs_with(path, source, types, growth=1.0):
    expected, found = package_weights(path, float_weights(source))
    assert found >= types
    assert_runs_as_stored(path, expected, growth)


def test_no_type_is_missing(gguf):
    decoded = {kind.name for kind in gguf.quants._type_traits}
    assert decoded == {*BLOCK_TYPES, "BF16", "F8_E4M3"}


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_random_blocks_decode_as_in_the_gguf_package(gguf, name):
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (64, 5 * size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
    np.testing.assert_array_equal(BLOCK_TYPES[name].read(data).dequantize(), expected)
    bits = 8 * packed_size(BLOCK_TYPES[name].format, 32, 256) / (32 * 256)
    assert bits == GROWN.get(name, 8 * size / weights)


@pytest.mark.parametrize("name", [*BY_THE_TOOL, "F16", "BF16"])
def test_types_from_llama_quantize(floats, source, tmp_path, name):
    llama_tool("llama-quantize", "--pure", floats, tmp_path / "model.gguf", name)
    assert_runs_with(tmp_path / "model.gguf", source, {name})


def test_mixed_types(floats, source, tmp_path):
    llama_tool("llama-quantize", floats, tmp_path / "model.gguf", "Q3_K_L")
    assert_runs_with(tmp_path / "model.gguf", source, {"Q3_K", "Q5_K", "Q6_K"})


@pytest.mark.slow
@pytest.mark.parametrize("name", SEARCHED)
def test_codebooks_from_llama_quantize(floats, source, importance, tmp_path, name):
    options = ["--imatrix", importance, "--tensor-type", f"ffn_={name}"]
    llama_tool("llama-quantize", *options, floats, tmp_path / "model.gguf", "Q4_0", 1)
    assert_runs_with(tmp_path / "model.gguf", source, {name}, growth=1.08)


@pytest.mark.parametrize("name", [*BY_THE_PACKAGE, "F8_E4M3"])
def test_types_from_the_package(gguf, floats, source, tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]

    def quantized(values):
        if name != "F8_E4M3":
            return gguf.quantize(values, kind)
        return values.astype(numpy_type("e4m3")).view(np.uint8)

    def edit(tensors):
        for key in [key for key, (data, _) in tensors.items() if data.ndim == 2]:
            tensors[key] = quantized(tensors[key][0]), kind

    path = rewrite(floats, tmp_path / "model.gguf", edit_tensors=edit)
    assert_runs_with(path, source, {name}, growth=1.01 if name == "F8_E4M3" else 1.0)


@pytest.mark.slow
def test_nvfp4_as_llama_cpp_converts_it_from_modelopt(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    folder = make_checkpoint(tmp_path / "source", "qwen3_moe", **WIDE | experts)
    expected = to_modelopt(folder)
    run(sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), folder)
    # So small a router is mostly padding.
    assert_runs_as_stored(folder / "model.gguf", expected, growth=1.06, tolerance=2e-7)
