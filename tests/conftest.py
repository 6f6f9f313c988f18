import functools
import gc
import os
import shutil
from pydoc_data.topics import topics

import pytest
import torch

from tests.support.checkpoints import SMOL, WIDE, make_checkpoint, quiet_engine
from tests.support.families import FAMILIES
from tokenmill.loaders.sources.locate import locate
from tokenmill.native import _native

# torch, transformers, Ray and the clients leave a million objects, which take a full garbage
# collection most of a second. So collections are rare, and pass over what earlier files left.
_OBJECTS_A_COLLECTION = 50_000
gc.set_threshold(_OBJECTS_A_COLLECTION)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """A server in a thread would thaw all that with each load, so only this fixture freezes."""
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(gc, "unfreeze", lambda: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ["TOKENMILL_HOME"] = str(home)
    os.environ["TOKENMILL_DATA_HOME"] = str(home / "data")
    os.environ["OLLAMA_MODELS"] = str(home / "ollama")
    os.environ["LLAMA_CACHE"] = str(home / "llama.cpp")
    os.environ["TOKENMILL_NO_SERVER"] = "1"  # Other tests' servers may be running.
    yield
    shutil.rmtree(home)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """A torch back end sets its process's threads, which would slow every later test's oracle."""
    torch.set_num_threads(1)


@pytest.fixture(params=_native.supported_instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    @functools.cache
    def make(family):
        return make_checkpoint(tmp_path_factory.mktemp(family), family)

    return make


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    @functools.cache
    def make(name):
        return FAMILIES[name].make(tmp_path_factory.mktemp("family"))

    return make


@pytest.fixture(scope="session")
def tiny(checkpoint_of):
    """The folder of a tiny random Llama. Tests that change it use `tiny_copy`."""
    return checkpoint_of("llama")


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    path = tmp_path_factory.mktemp("prose") / "prose.txt"
    path.write_text(topics["execmodel"] + topics["exceptions"], "utf-8")
    return path


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def engine(tiny):
    with quiet_engine(tiny) as engine:
        yield engine


@pytest.fixture(scope="session")
def smol_folder():
    return locate(SMOL)


@pytest.fixture(scope="session")
def smol(smol_folder):
    with quiet_engine(smol_folder) as engine:
        yield engine
