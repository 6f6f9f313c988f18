import shutil

import pytest
import torch

from tests.support.checkpoints import WIDE, make_checkpoint


@pytest.fixture
def wide_copy(wide, tmp_path):
    torch.manual_seed(0)
    return shutil.copytree(wide, tmp_path / "model")


@pytest.fixture(scope="session", params=["qwen2", "qwen3"])
def wide_qwen(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("qwen"), request.param, **WIDE)
