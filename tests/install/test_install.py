"""Installing as a user does, in clean environments outside the checkout. Needs qemu-user."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL, make_checkpoint
from tokenmill.system.hardware import EXTRAS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
QUESTION = ["What is the capital of France?", "-q", "q8", "--temperature", "0", "--max-tokens", "8"]
# What pip is to take for torch, since the newest is a download of gigabytes.
CONSTRAINTS = "torch==2.13.0\n"


class Environment:
    """Its path holds nothing but itself, unless it is to compile."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "venv" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        (folder / "constraints.txt").write_text(CONSTRAINTS)

    def run(self, *command, has_tools=False, check=True):
        path = [str(self.python.parent), *[os.environ["PATH"]] * has_tools]
        result = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | {"PATH": os.pathsep.join(path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert (result.returncode == 0) == check, result.stdout + result.stderr
        return result.stdout if check else result.stderr

    def install(self, *what, has_tools=False):
        options = ["--no-compile", "--constraint", "constraints.txt"]
        self.run("pip", "install", *options, *what, has_tools=has_tools)

    def assert_answers(self, *flags):
        assert "Paris" in self.run("tokenmill", "run", SMOL, *QUESTION, *flags)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Made from the source package, so that this is shown to be whole."""
    builder = Environment(tmp_path_factory.mktemp("builder"))
    builder.install("build")
    builder.run("python", "-m", "build", "--outdir", "dist", ROOT, has_tools=True)
    (path,) = builder.folder.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("bare"))
    environment.install("--only-binary=:all:", wheel)
    return environment


def test_the_wheel_needs_no_compiler(bare):
    bare.assert_answers()
    assert not any(json.loads(bare.run("tokenmill", "doctor", "--json"))["extras"].values())


def test_the_wheel_needs_no_avx(bare, monkeypatch):
    monkeypatch.setenv("TOKENMILL_STALL_SECONDS", "900")
    emulated = ["qemu-x86_64", "-cpu", "Nehalem", bare.python, "-m", "tokenmill"]
    report = json.loads(bare.run(*emulated, "doctor", "--json", has_tools=True))
    assert report["instruction_sets"] == ["portable"]
    assert "Paris" in bare.run(*emulated, "run", SMOL, *QUESTION, has_tools=True)


def test_a_git_url(tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"git+{ROOT.as_uri()}", has_tools=True)
    environment.assert_answers()


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    """For each extra, a command that needs it."""
    folder = make_checkpoint(tmp_path_factory.mktemp("cohere"), "cohere")
    return {
        "gpu": ["run", SMOL, "Hi", "--device", "torch-cpu"],
        "webgpu": ["run", SMOL, "Hi", "--device", "vulkan"],
        "cluster": ["status"],
        "transformers": ["run", folder, "Hi"],
        "modelscope": ["run", "modelscope://org/name", "Hi"],
        "s3": ["run", "s3://bucket/model", "Hi"],
        "redis": ["serve", SMOL, "--port", 0, "--kv-cache-url", "redis://127.0.0.1:1"],
    }


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_gives_its_command(bare, uses, extra):
    error = bare.run("tokenmill", *uses[extra], check=False)
    assert f"pip install 'tokenmill[{extra}]'" in error
    assert "Traceback" not in error


IMPORTS = {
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
