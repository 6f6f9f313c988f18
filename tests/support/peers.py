"""Other projects' tools, which make the tests' files. Running this module fetches them."""

import importlib.util
import shutil
import subprocess
import sys
from unittest import mock

from benchmarks import llama_cpp

_CONDA = llama_cpp.CACHE / "conda-9222"
_REDIS = llama_cpp.CACHE / "redis"
_PACKERS = llama_cpp.CACHE / "packers-1"


def llama_tool(name, *arguments, **options):
    return run(_llama_path(name), *arguments, **options)


def _llama_path(name):
    """conda-forge's build saves a quarter of an hour, where micromamba is at hand."""
    if not (_CONDA / "bin" / name).exists():
        if shutil.which("micromamba") is None:
            return llama_cpp.tool(name)
        run("micromamba", "create", "-y", "-p", _CONDA, "-c", "conda-forge", "llama.cpp=9222=cpu*")
    return _CONDA / "bin" / name


def redis_server():
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return found
    if not (_REDIS / "bin" / "redis-server").exists():
        assert shutil.which("micromamba"), "Install redis-server, valkey-server or micromamba."
        run("micromamba", "create", "-y", "-p", _REDIS, "-c", "conda-forge", "redis-server")
    return _REDIS / "bin" / "redis-server"


def convert_with_llama_cpp(folder, target, kind):
    run(sys.executable, llama_cpp.converter(), folder, "--outtype", kind, "--outfile", target)
    return target


def packer(path):
    """One file of AutoGPTQ or AutoAWQ. Whole, they need a GPU and an old transformers."""
    spec = importlib.util.spec_from_file_location("packer", _packers() / path)
    module = importlib.util.module_from_spec(spec)
    helpers = mock.Mock(try_import=lambda name: (None, ""), get_best_device=lambda: "cpu")
    names = ("awq", "awq.utils", "awq.utils.module", "awq.utils.utils", "awq.utils.packing_utils")
    sys.modules.update(dict.fromkeys(names, helpers))
    try:
        spec.loader.exec_module(module)
    finally:
        for name in names:
            del sys.modules[name]
    return module


def _packers():
    if not _PACKERS.exists():
        # Only their Python is used, so one platform's wheels do everywhere.
        wheels = ["--python-version=3.11", "--platform=manylinux2014_x86_64", "--only-binary=:all:"]
        packages = ["auto-gptq==0.7.1", "autoawq==0.2.7.post3"]
        run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--target",
            _PACKERS,
            *wheels,
            *packages,
        )
    return _PACKERS


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, **options)
    output = (result.stdout + result.stderr).decode(errors="replace")
    assert result.returncode == 0, output[-3000:]
    return output


if __name__ == "__main__":
    _packers()
    redis_server()
    llama_cpp.converter()
    for name in ("llama-quantize", "llama-gguf-split", "llama-perplexity", "llama-tokenize"):
        _llama_path(name)
