"""Installing as a user does, with an empty home and outside the checkout.

The clone and the git URL take the checkout's last commit, so commit a change before testing it.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from benchmarks.recordings import as_wav, spoken, word_errors
from tests.support.c_library import Model
from tests.support.checkpoints import SMOL
from tests.support.recordings import ENGLISH
from tests.support.servers import running
from tests.support.tiny_models import TEXT, Known
from tokenmill.system.hardware import EXTRAS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
WHISPER = "openai/whisper-tiny"
QUESTION = "What is the capital of France?"
GREEDY = ["-q", "q8", "--temperature", "0", "--max-tokens", "8"]
# What pip is to take for torch, since the newest is a download of gigabytes.
CONSTRAINTS = "torch==2.13.0\n"
# Variables that start so would lead back to the developer's own models, packages or make.
PRIVATE_VARIABLES = (
    *("TOKENMILL_", "HF_HOME", "HF_HUB_CACHE", "OLLAMA_", "LLAMA_", "XDG_"),
    *("PYTHON", "VIRTUAL_ENV", "VENV", "MAKE", "MFLAGS"),
    "OPENBLAS_CORETYPE",  # It would hold NumPy to kernels that an emulated processor lacks.
)


class User:
    """Has an empty home, and works in `folder`."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        self.home.mkdir()
        self.bin = folder / "venv" / "bin"
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(PRIVATE_VARIABLES)
        }
        self.variables |= {
            "HOME": str(self.home),
            "PATH": str(self.bin),
            "PIP_CACHE_DIR": str(folder.parent / "pip-cache"),
            "TOKENMILL_NO_SERVER": "1",  # Other tests' servers may be running.
        }

    def run(self, *command, typed="", has_tools=False, check=True, **variables):
        """Only with `has_tools` does the path hold a compiler, or any other program."""
        if has_tools:
            variables["PATH"] = os.pathsep.join([str(self.bin), os.environ["PATH"]])
        result = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.variables | variables,
            input=typed,
            capture_output=True,
            text=True,
        )
        assert (result.returncode == 0) == check, result.stdout + result.stderr
        return result.stdout if check else result.stderr


class Environment(User):
    """A user with a new virtual environment."""

    def __init__(self, folder):
        super().__init__(folder)
        self.run(sys.executable, "-m", "venv", "venv")
        (folder / "constraints.txt").write_text(CONSTRAINTS)

    def install(self, *what, has_tools=False):
        options = ["--no-compile", "--constraint", "constraints.txt"]
        self.run("pip", "install", *options, *what, has_tools=has_tools)


@pytest.fixture(scope="module")
def cloner(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("cloner"))
    user.run("git", "clone", ROOT, "tokenmill", has_tools=True)
    yield user
    shutil.rmtree(user.folder)


def test_make_chat_in_a_fresh_clone(cloner):
    typed = f"/set temperature=0\n{QUESTION}\n"
    assert "Paris" in cloner.run("make", "-C", "tokenmill", "chat", typed=typed, has_tools=True)
    assert not cloner.run("git", "-C", "tokenmill", "status", "--porcelain", has_tools=True)


def test_a_wheel_built_in_a_clone_leaves_the_c_library_of_the_tests(cloner):
    clone = cloner.folder / "tokenmill"
    cloner.run("make", "-C", clone, ".venv/.built", has_tools=True)
    cloner.run(clone / ".venv/bin/pip", "wheel", "--no-deps", clone, has_tools=True)
    (build,) = clone.glob("build/editable-*")
    install = ["cmake", "--install", build, "--component", "library", "--prefix", "installed"]
    cloner.run(*install, has_tools=True)
    assert (cloner.folder / "installed" / "lib" / "libtokenmill.so").exists()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Made from the source package, so that this is shown to be whole."""
    builder = Environment(tmp_path_factory.mktemp("builder"))
    builder.install("build")
    builder.run("python", "-m", "build", "--outdir", "dist", ROOT, has_tools=True)
    (path,) = builder.folder.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module", params=["wheel", "git_url"])
def installed(request, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp(request.param))
    if request.param == "wheel":
        environment.install("--only-binary=:all:", request.getfixturevalue("wheel"))
    else:
        environment.install(f"git+{ROOT.as_uri()}", has_tools=True)
    yield environment
    shutil.rmtree(environment.folder)


def test_pull(installed):
    installed.run("tokenmill", "pull", SMOL)
    assert SMOL in installed.run("tokenmill", "list")
    assert any(installed.home.rglob("*.safetensors"))
    assert "Paris" in installed.run("tokenmill", "run", SMOL, QUESTION, *GREEDY, HF_HUB_OFFLINE="1")


def test_chat(installed):
    assert "Paris" in installed.run("tokenmill", "chat", SMOL, *GREEDY, typed=f"{QUESTION}\n")


def test_serve(installed):
    command = ["tokenmill", "serve", SMOL, "-q", "q8", "--port", 0]
    with running(command, cwd=installed.folder, env=installed.variables) as server:
        messages = [{"role": "user", "content": QUESTION}]
        reply = server.client.chat.completions.create(
            model=SMOL, messages=messages, temperature=0, max_tokens=8
        )
        assert "Paris" in reply.choices[0].message.content
        assert "<html" in server.http.get("/", headers={"Accept": "text/html"}).text
        server.http.get("/assets/vendor.js").raise_for_status()


def test_transcribe(installed):
    (installed.folder / "talk.wav").write_bytes(as_wav(spoken(ENGLISH)))
    installed.install("--only-binary=:all:", "tokenmill[audio]")
    text = installed.run("tokenmill", "transcribe", "talk.wav", "--model", WHISPER)
    assert word_errors(ENGLISH, text) <= 2, text


def test_package(installed):
    installed.run("tokenmill", "package", SMOL, "-q", "q8", "--target", "web", "-o", "site")
    package, site = installed.folder / "site", ROOT / "src/tokenmill/workbench/packaging/site"
    for path in site.rglob("*"):
        assert (package / path.relative_to(site)).exists()
    tokenizer = Tokenizer.from_file(str(package / "tokenizer.json"))
    with Model(package) as model:
        reply = model.generate(tokenizer.encode("The capital of France is").ids, 4, temperature=0)
    assert "Paris" in tokenizer.decode(reply)


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    """The wheel without any extra."""
    environment = Environment(tmp_path_factory.mktemp("bare"))
    environment.install("--only-binary=:all:", wheel)
    return environment


def test_the_wheel_brings_no_extra(bare):
    assert not any(json.loads(bare.run("tokenmill", "doctor", "--json"))["extras"].values())


def test_the_wheel_needs_no_avx(bare):
    emulated = ["qemu-x86_64", "-cpu", "Nehalem", bare.bin / "python", "-m", "tokenmill"]
    report = json.loads(bare.run(*emulated, "doctor", "--json", has_tools=True))
    assert report["instruction_sets"] == ["portable"]
    command = [*emulated, "run", SMOL, QUESTION, *GREEDY]
    assert "Paris" in bare.run(*command, has_tools=True, TOKENMILL_STALL_SECONDS="900")


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    """For each extra, a command that needs it."""
    without_a_family = Known("codegen", TEXT | {"rotary_dim": 8})
    folder = without_a_family.make(tmp_path_factory.mktemp("codegen"))
    (folder / "talk.wav").write_bytes(as_wav(spoken(ENGLISH)))
    return {
        "audio": ["transcribe", folder / "talk.wav", "--model", WHISPER],
        "gpu": ["run", SMOL, "Hi", "--device", "torch-cpu"],
        "webgpu": ["run", SMOL, "Hi", "--device", "vulkan"],
        "cluster": ["status", "--address", "127.0.0.1:1"],
        "transformers": ["run", folder, "Hi"],
        "modelscope": ["run", "modelscope://org/model", "Hi"],
        "s3": ["run", "s3://bucket/model", "Hi"],
        "redis": ["serve", SMOL, "--port", 0, "--kv-cache-url", "redis://127.0.0.1:1"],
    }


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_gives_its_command(bare, uses, extra):
    error = bare.run("tokenmill", *uses[extra], check=False)
    assert f"pip install 'tokenmill[{extra}]'" in error
    assert "Traceback" not in error


IMPORTS = {
    "audio": "av",
    "gpu": "tokenmill.backends.torch.backend, tokenmill.backends.torch.fast",
    "webgpu": "tokenmill.backends.wgpu.backend",
    "cluster": "tokenmill.cluster.deploying, tokenmill.cluster.ingress, tokenmill.cluster.replica",
    "transformers": "tokenmill.backends.fallback.backend",
    "modelscope": "modelscope_hub",
    "s3": "s3fs",
    "redis": "tokenmill.engine.tiers.redis_store",
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_that_command_installs_the_extra_alone(wheel, tmp_path, extra):
    environment = Environment(tmp_path)
    environment.install(wheel)
    environment.install("--only-binary=:all:", f"tokenmill[{extra}]")
    environment.run("pip", "check")
    environment.run("python", "-c", f"import {IMPORTS[extra]}")
    assert json.loads(environment.run("tokenmill", "doctor", "--json"))["extras"][extra]
    shutil.rmtree(tmp_path / "venv")
