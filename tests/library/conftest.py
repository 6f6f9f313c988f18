import pytest

from tests.support.commands import tokenmill
from tests.support.hubs import local_hub


@pytest.fixture(scope="session")
def gguf_files(wide, tmp_path_factory):
    """One model at three sizes, under the names that a repository would give them."""
    folder = tmp_path_factory.mktemp("gguf")
    for quantization, tag in {"q4": "Q4_K_M", "q8": "Q8_0", "f16": "F16"}.items():
        tokenmill("convert", wide, "-q", quantization, "-o", folder / f"Tiny-{tag}.gguf")
    return folder


@pytest.fixture(scope="session")
def q4(gguf_files):
    return gguf_files / "Tiny-Q4_K_M.gguf"


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """The home of a user with no models, which is the working directory too."""
    for name in ("TOKENMILL_HOME", "TOKENMILL_DATA_HOME", "LLAMA_CACHE", "MODELSCOPE_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "MLC_LLM_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / ".ollama/models"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def hub(user, gguf_files, wide, monkeypatch):
    with local_hub(user / ".cache/huggingface/hub", monkeypatch) as hub:
        hub.add_folder("org/Tiny-GGUF", gguf_files)
        hub.add_folder("org/Wide", wide)
        yield hub
