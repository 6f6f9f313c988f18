"""What llama.cpp's converter makes of each family runs as its source does."""

import shutil
import sys

import gguf
import pytest

from benchmarks import llama_cpp
from tests.support.checkpoints import edit_json
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.gguf_files import rewrite
from tests.support.peers import run

pytestmark = pytest.mark.slow

Q8_0 = gguf.GGMLQuantizationType.Q8_0
# What real checkpoints have and the converter needs, where the tiny ones lack it.
_EPSILON = {"rms_norm_eps": 1e-6}
EXTRAS = {
    "qwen": {
        "architectures": ["QWenLMHeadModel"],
        "layer_norm_epsilon": 1e-6,
        "max_position_embeddings": 256,
    },
    "baichuan": {"architectures": ["BaichuanForCausalLM"], **_EPSILON},
    "baichuan 13b": {"architectures": ["BaichuanForCausalLM"], **_EPSILON},
    "internlm2": {"architectures": ["InternLM2ForCausalLM"], "rope_theta": 1e4, **_EPSILON},
    "orion": {"architectures": ["OrionForCausalLM"], **_EPSILON},
    "chatglm": {"architectures": ["ChatGLMModel"]},
    "mistral": {"sliding_window": None},  # The converter would leave it out.
    "starcoder2": {"sliding_window": None},
    "glm": {"layernorm_epsilon": 1.5625e-7},
    "gpt_neox": {"rotary_pct": 0.25},
    "gpt_neox sequential": {"rotary_pct": 0.25},
    "gpt2": {"n_ctx": 256},
    "gemma3": {"layer_types": None, "_sliding_window_pattern": None},
}
NAMES = [
    *EXTRAS,
    *(
        "gemma",
        "gemma2",
        "phi2",
        "phi3",
        "phi3 longrope",
        "gpt_bigcode",
    ),
    *(
        "bloom",
        "stablelm",
        "stablelm 12b",
        "glm4",
        "olmo2",
        "mixtral",
        "qwen2_moe",
        "qwen3_moe",
    ),
]


@pytest.fixture(scope="module")
def converted(family_folder, tmp_path_factory):
    folders = {}
    for name in NAMES:
        folders[name] = shutil.copytree(
            family_folder(name), tmp_path_factory.mktemp("gguf") / "model"
        )
        edit_json(folders[name] / "config.json", **EXTRAS.get(name, {}))
    run(
        sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), *folders.values()
    )
    return folders


def logits(path):
    return logits_in_chunks(load_executor(path), list(range(60)))[
        :, :400
    ]  # The converter may drop padding.


@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_the_sources(converted, name):
    folder = converted[name]
    assert (folder / "model.gguf").exists(), (folder / "error.txt").read_text()
    assert relative_error(logits(folder / "model.gguf"), logits(folder)) < 2e-3


def test_quantized_experts(converted, tmp_path):
    source = converted["qwen2_moe"] / "model.gguf"

    def quantize(tensors):
        for name in [name for name in tensors if "gate_exps" in name or "up_exps" in name]:
            tensors[name] = gguf.quantize(tensors[name][0], Q8_0), Q8_0

    rewrite(source, tmp_path / "q8.gguf", edit_tensors=quantize)
    errors = abs(logits(tmp_path / "q8.gguf") - logits(source))
    assert 0 < errors.mean() < 0.03 * abs(logits(source)).mean()
