"""KL divergence from the unquantized model: on llama.cpp's files beside it, and of our quantizer.

Each engine is compared with its own run of the unquantized weights, on the same tokens.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import llama_cpp, tables
from benchmarks.machine import MODEL, processor
from tokenmill.loaders.sources.locate import locate

CONTEXT = 512


def tokenmill(*arguments: object) -> str:
    return llama_cpp.run(sys.executable, "-m", "tokenmill", *arguments)


class Comparison:
    def __init__(self, source: Path, text: Path, windows: int, folder: Path) -> None:
        self._ours = [text, "--against", source, "--context", CONTEXT, "--windows", windows]
        base = ["--kl-divergence-base", folder / "base.kld"]
        self._theirs = ["-f", text, "-c", CONTEXT, "--chunks", windows, *base]
        self._source = source

    def save_their_reference(self) -> None:
        # llama.cpp rounds the activations to the type of float weights, so these are widened.
        floats = llama_cpp.make_gguf(self._source, "F32")
        llama_cpp.run(llama_cpp.tool("llama-perplexity"), "-m", floats, *self._theirs)

    def ours(self, model: Path, *flags: str) -> dict[str, float]:
        return json.loads(tokenmill("eval", model, *self._ours, "--json", *flags))

    def theirs(self, model: Path) -> float:
        tool = llama_cpp.tool("llama-perplexity")
        output = llama_cpp.run(tool, "-m", model, *self._theirs, "--kl-divergence", with_log=True)
        return float(re.search(r"Mean +KLD: +([\d.]+)", output)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--calibration", type=Path, help="by default, llama.cpp's manual")
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K_M", "Q8_0"])
    parser.add_argument("--only", choices=["engines", "quantizers"], help="one of the two tables")
    arguments = parser.parse_args()
    llama_cpp.forget_build_from_another_processor(processor())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text").write_text("\n".join(topics.values()), "utf-8")
        (folder / "calibration").write_text(llama_cpp.manual(), "utf-8")
        source = locate(arguments.model)
        comparison = Comparison(
            source, arguments.text or folder / "text", arguments.windows, folder
        )
        tables.peer("llama.cpp", llama_cpp.DESCRIPTION)
        if arguments.only != "quantizers":
            compare_engines(comparison, source, arguments.types)
        if arguments.only != "engines":
            calibration = arguments.calibration or folder / "calibration"
            compare_quantizers(comparison, source, calibration, folder)


def compare_engines(comparison: Comparison, source: Path, kinds: list[str]) -> None:
    comparison.save_their_reference()
    tables.header("File", "tokenmill, KL divergence", "llama.cpp", "Ratio")
    for kind in kinds:
        file = llama_cpp.make_gguf(source, kind)
        ours, theirs = comparison.ours(file)["kl_divergence"], comparison.theirs(file)
        tables.row(kind, f"{ours:.5f}", f"{theirs:.5f}", f"{ours / theirs:.2f}")


def compare_quantizers(
    comparison: Comparison, source: Path, calibration: Path, folder: Path
) -> None:
    def report(label: str, file: Path, *flags: str) -> None:
        result = comparison.ours(file, *flags)
        divergence = f"{result['kl_divergence']:.5f} ± {result['kl_standard_error']:.5f}"
        size, agreement = file.stat().st_size / 1e6, result["top_token_agreement"]
        tables.row(label, f"{size:.1f}", divergence, f"{agreement:.1%}")

    tables.header("Weights", "MB", "KL divergence, with its standard error", "Same top token")
    report("llama.cpp's pure Q4_0", llama_cpp.make_gguf(source, "Q4_0", pure=True))
    file = folder / "model.gguf"
    for name, calibrates in (("q4", False), ("q4", True), ("q5", False), ("q8", False)):
        flags = ["--calibration", calibration] if calibrates else []
        tokenmill("convert", source, "-q", name, "-o", file, "--force", *flags)
        report(f"`{name}`{', calibrated' * calibrates}", file)
    for cache in ("q8", "q4"):
        report(f"`q8`, with the KV cache in `{cache}`", file, "--kv-cache-dtype", cache)


if __name__ == "__main__":
    main()
