import shutil

import pytest
import torch

from tests.support.checkpoints import WIDE, make_checkpoint
from tests.support.peers import convert_with_llama_cpp
from tests.support.tokenizers import with_sentence_piece

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 5000.0}


@pytest.fixture
def wide_copy(wide, tmp_path):
    torch.manual_seed(0)
    return shutil.copytree(wide, tmp_path / "model")


@pytest.fixture(scope="session", params=["qwen2", "qwen3"])
def wide_qwen(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("qwen"), request.param, **WIDE)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    options = WIDE | {"rope_parameters": LLAMA3_ROPE}
    return with_sentence_piece(make_checkpoint(tmp_path_factory.mktemp("llama"), **options))


@pytest.fixture(scope="session")
def floats(source, tmp_path_factory):
    """`source` as GGUF."""
    return convert_with_llama_cpp(source, tmp_path_factory.mktemp("gguf") / "f32.gguf", "f32")
