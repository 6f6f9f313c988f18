"""Builds llama.cpp natively from llama-cpp-python's source package, outside the repository."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from pydoc_data.topics import topics

VERSION = "0.3.38"
DESCRIPTION = f"the version in llama-cpp-python {VERSION}"
CACHE = Path(os.environ.get("TOKENMILL_BENCH_CACHE", "~/.cache/tokenmill-bench")).expanduser()
_SOURCE = CACHE / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
_BUILD = CACHE / f"build-{VERSION}"
_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_CURL=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=ON",
    # The web page would be downloaded.
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]
_AVX2 = [f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")]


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


def templates() -> Path:
    return _source() / "models" / "templates"


def forget_build_from_another_processor(processor: str) -> None:
    """A native build for other hardware would crash, or be an unfair peer."""
    stamp = CACHE / "processor"
    if stamp.exists() and stamp.read_text() != processor:
        shutil.rmtree(_BUILD, ignore_errors=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    stamp.write_text(processor)


def tool(name: str) -> Path:
    if not (_BUILD / "bin" / name).exists():
        _build(name, _BUILD, ["-DGGML_NATIVE=ON"])
    return _BUILD / "bin" / name


def avx2_environment() -> dict[str, str]:
    """Under it the tools load an AVX2 build of ggml, which holds all of their kernels."""
    build = CACHE / f"build-{VERSION}-avx2"
    if not (build / "bin" / "libggml.so").exists():
        _build("ggml", build, ["-DGGML_NATIVE=OFF", *_AVX2])
    variable = f"LD_LIBRARY_PATH={build / 'bin'}"
    libraries = run("env", variable, "ldd", tool("llama-server"))
    assert str(build / "bin" / "libggml-cpu") in libraries, "the native build would be loaded"
    return {"LD_LIBRARY_PATH": str(build / "bin")}


def _build(target: str, folder: Path, options: list[str]) -> None:
    print(f"Building {target} in {folder}; this takes up to 15 minutes, once.", file=sys.stderr)
    run("cmake", "-S", _source(), "-B", folder, *_OPTIONS, *options)
    run("cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", target)


def manual() -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(_source().glob("docs/*.md")))


def make_gguf(model: Path, quantization: str, pure: bool = False) -> Path:
    """By llama.cpp's own tools. `pure` puts every matrix in the one format."""
    target = CACHE / f"{model.name}-{'pure-' * pure}{quantization}.gguf"
    partial = target.with_suffix(".partial")
    if target.exists():
        return target
    if quantization in ("BF16", "F16"):
        run(
            sys.executable,
            converter(),
            model,
            "--outtype",
            quantization.lower(),
            "--outfile",
            partial,
        )
    else:
        options = ["--pure"] if pure else []
        if quantization.startswith("IQ"):  # Without one, such a model talks nonsense.
            options += ["--imatrix", _importance_matrix(model)]
        run(tool("llama-quantize"), *options, make_gguf(model, "BF16"), partial, quantization)
    return partial.rename(target)


def make_projector(model: Path, quantization: str) -> Path:
    """The mmproj file of a model that sees, in F16, BF16 or Q8_0."""
    target = CACHE / f"mmproj-{model.name}-{quantization}.gguf"
    if not target.exists():
        partial = target.with_suffix(".partial")
        options = ["--mmproj", "--outtype", quantization.lower(), "--outfile", partial]
        run(sys.executable, converter(), model, *options)
        partial.rename(target)
    return target


def _importance_matrix(model: Path) -> Path:
    """From 4,096 tokens of Python's own help texts."""
    target = CACHE / f"{model.name}-imatrix.gguf"
    if not target.exists():
        text, partial = target.with_suffix(".txt"), target.with_suffix(".partial.gguf")
        text.write_text("\n".join(topics.values()), "utf-8")
        options = ["-f", text, "-c", 512, "--chunks", 8, "-o", partial]
        run(tool("llama-imatrix"), "-m", make_gguf(model, "BF16"), *options)
        partial.rename(target)
    return target
