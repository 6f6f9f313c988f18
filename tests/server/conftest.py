import pytest

from tests.support.checkpoints import SMOL
from tests.support.servers import running_server


@pytest.fixture(scope="module")
def smol_server(smol_folder):
    with running_server(SMOL, "--quantization", "q8") as server:
        yield server


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--served-model-name", "org/tiny", "--enable-tracing"]
    with running_server(tiny, *flags, "--overrides", "context_window_size=800;") as server:
        yield server
