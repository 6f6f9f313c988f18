"""Other projects' tools, which make the tests' files. Running this module fetches them."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

from benchmarks import llama_cpp

_CONDA = llama_cpp.CACHE / "conda-9222"
_REDIS = llama_cpp.CACHE / "redis"
_OLLAMA = llama_cpp.CACHE / "ollama-0.24.0"
_PACKERS = llama_cpp.CACHE / "packers-1"
_BITSANDBYTES = llama_cpp.CACHE / "bitsandbytes-0.51.0"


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


def ollama():
    """The program's path. It calls out by itself, so run it within `namespaces.isolated()`."""
    if not (_OLLAMA / "bin" / "ollama").exists():
        assert shutil.which("micromamba"), "Install micromamba, which fetches Ollama."
        run("micromamba", "create", "-y", "-p", _OLLAMA, "-c", "conda-forge", "ollama=0.24.0=cpu*")
    return _OLLAMA / "bin" / "ollama"


def convert_with_llama_cpp(folder, target, kind):
    run(sys.executable, llama_cpp.converter(), folder, "--outtype", kind, "--outfile", target)
    return target


def q4_k_m_with_llama_cpp(folder, name):
    """It takes minutes for a real model, so the file is kept."""
    target = llama_cpp.CACHE / f"{name}-Q4_K_M.gguf"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=llama_cpp.CACHE) as work:
            floats = convert_with_llama_cpp(folder, Path(work, "bf16.gguf"), "bf16")
            llama_tool("llama-quantize", floats, Path(work, "q4.gguf"), "Q4_K_M")
            Path(work, "q4.gguf").rename(target)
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
    return _fetch(_PACKERS, "manylinux2014_x86_64", "auto-gptq==0.7.1", "autoawq==0.2.7.post3")


def _fetch(folder, platform, *packages):
    """Only their Python is used, so one platform's wheels do everywhere."""
    if not folder.exists():
        wheels = ["--python-version=3.11", f"--platform={platform}", "--only-binary=:all:"]
        pip = [sys.executable, "-m", "pip", "install", "--no-deps"]
        run(*pip, "--target", folder, *wheels, *packages)
    return folder


@cache
def bitsandbytes():
    return _package("bitsandbytes", _fetch_bitsandbytes() / "bitsandbytes")


def _fetch_bitsandbytes():
    """Its wheel for macOS has no CUDA libraries, and runs anywhere in plain torch."""
    return _fetch(_BITSANDBYTES, "macosx_14_0_arm64", "bitsandbytes==0.51.0")


@cache
def newest_gguf():
    """llama.cpp's own copy of the gguf package, which knows more types than the released one."""

    def take_modules():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] == "gguf"}

    released = take_modules()
    try:
        return _package("gguf", llama_cpp.converter().parent / "gguf-py" / "gguf")
    finally:
        take_modules()
        sys.modules.update(released)


def _package(name, folder):
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, **options)
    output = (result.stdout + result.stderr).decode(errors="replace")
    assert result.returncode == 0, output[-3000:]
    return output


if __name__ == "__main__":
    _packers()
    _fetch_bitsandbytes()
    redis_server()
    ollama()
    llama_cpp.converter()
    for name in ("llama-quantize", "llama-gguf-split", "llama-perplexity", "llama-tokenize"):
        _llama_path(name)
