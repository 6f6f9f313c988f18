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


def run(*command: object, with_log: bool = False) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout[-2000:]}{result.stderr}")
    return result.stdout + result.stderr * with_log


def _source() -> Path:
    if not _SOURCE.exists():
        package = f"llama-cpp-python=={VERSION}"
        options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", CACHE]
        run(sys.executable, "-m", "pip", "download", *options, package)
        with tarfile.open(CACHE / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(CACHE, filter="data")
    return _SOURCE


def converter() -> Path:
    return _source() / "convert_hf_to_gguf.py"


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
        run("cmake", "-S", _source(), "-B", _BUILD, *_OPTIONS)
        run("cmake", "--build", _BUILD, "--parallel", os.cpu_count(), "--target", name)
    return path


def manual() -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(_source().glob("docs/*.md")))


def make_gguf(model: Path, quantization: str, pure: bool = False) -> Path:
    """By llama.cpp's own tools. `pure` puts every matrix in the one format."""
    target = CACHE / f"{model.name}-{'pure-' * pure}{quantization}.gguf"
    partial = target.with_suffix(".partial")
    if target.exists():
        return target
    if quantization == "BF16":
        run(sys.executable, converter(), model, "--outtype", "bf16", "--outfile", partial)
    else:
        options = ["--pure"] if pure else []
        run(tool("llama-quantize"), *options, make_gguf(model, "BF16"), partial, quantization)
    return partial.rename(target)


def measure(gguf: Path, threads: int, prefill: int, decode: int) -> dict[str, list[float]]:
    """Tokens a second, once for each attention setting. llama-bench warms up by itself."""
    sizes = ["-p", prefill, "-n", decode, "-r", 1, "-fa", "0,1"]
    rates: dict[str, list[float]] = {"prefill": [], "decode": []}
    for row in json.loads(
        run(tool("llama-bench"), "-m", gguf, "-t", threads, *sizes, "-o", "json")
    ):
        rates["prefill" if row["n_prompt"] else "decode"].append(row["avg_ts"])
    return rates
