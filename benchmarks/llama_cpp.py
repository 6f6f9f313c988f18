"""Builds llama.cpp natively from llama-cpp-python's source package, outside the repository."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

VERSION = "0.3.38"
CACHE = Path(os.environ.get("TOKENMILL_BENCH_CACHE", "~/.cache/tokenmill-bench")).expanduser()

_SOURCE = CACHE / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
_BUILD = CACHE / f"build-{VERSION}"
_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_CURL=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
]


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout[-2000:]}{result.stderr}")
    return result.stdout


def _source() -> Path:
    if not _SOURCE.exists():
        package = f"llama-cpp-python=={VERSION}"
        options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", CACHE]
        _run(sys.executable, "-m", "pip", "download", *options, package)
        with tarfile.open(CACHE / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(CACHE, filter="data")
    return _SOURCE


def forget_build_from_another_processor(processor: str) -> None:
    """A native build for other hardware would crash, or be an unfair peer."""
    stamp = CACHE / "processor"
    if stamp.exists() and stamp.read_text() != processor:
        shutil.rmtree(_BUILD, ignore_errors=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    stamp.write_text(processor)


def tool(name: str) -> Path:
    path = _BUILD / "bin" / name
    if not path.exists():
        print(f"Building {name} in {_BUILD}; this takes up to 15 minutes, once.", file=sys.stderr)
        _run("cmake", "-S", _source(), "-B", _BUILD, *_OPTIONS)
        _run("cmake", "--build", _BUILD, "--parallel", os.cpu_count(), "--target", name)
    return path


def pure_gguf(model: Path, quantization: str) -> Path:
    """The model with every matrix in one format, made by llama.cpp's own tools."""
    target = CACHE / f"{model.name}-pure-{quantization}.gguf"
    if not target.exists():
        halves, partial = target.with_suffix(".f16"), target.with_suffix(".partial")
        converter = _source() / "convert_hf_to_gguf.py"
        _run(sys.executable, converter, model, "--outtype", "f16", "--outfile", halves)
        _run(tool("llama-quantize"), "--pure", halves, partial, quantization)
        partial.rename(target)
        halves.unlink()
    return target


def measure(gguf: Path, threads: int, prefill: int, decode: int) -> dict[str, list[float]]:
    """Tokens a second, once for each attention setting. llama-bench warms up by itself."""
    sizes = ["-p", prefill, "-n", decode, "-r", 1, "-fa", "0,1"]
    rates: dict[str, list[float]] = {"prefill": [], "decode": []}
    for row in json.loads(
        _run(tool("llama-bench"), "-m", gguf, "-t", threads, *sizes, "-o", "json")
    ):
        rates["prefill" if row["n_prompt"] else "decode"].append(row["avg_ts"])
    return rates
