"""Peak resident memory of a first load and of a conversion, beside the bound that they keep to.

The bound is 1.3 times the larger of the packed model and its largest tensor, plus 300 MB.
For the file with codebooks it is 1.3 times that file, plus 300 MB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import llama_cpp, tables
from benchmarks.machine import MODEL, peak_megabytes
from tokenmill.loaders.sources.locate import locate

_CODEBOOK_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# In a child, since a child's peak memory starts from its parent's.
_SIZES = """
import json, sys
from tokenmill.loading.checkpoints import open_model
from tokenmill.backends.cpu.weights import WeightLayout
model = open_model(*sys.argv[1:])
largest = max(array.size for array in model.checkpoint.tensors.arrays.all)
packed = WeightLayout(model.plan.weights, model.weights).size
print(json.dumps([str(model.path), max(largest, packed)]))
"""


def path_and_bound(*model: object) -> tuple[Path, float]:
    path, size = json.loads(llama_cpp.run(sys.executable, "-c", _SIZES, *model))
    return Path(path), bound_for(size)


def bound_for(size: int) -> float:
    return 1.3 * size / 1e6 + 300


def report(label: str, bound: float, *arguments: object) -> None:
    with tempfile.TemporaryDirectory() as home:
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "tokenmill", *map(str, arguments)],
            env=os.environ | {"TOKENMILL_HOME": home},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        peak = peak_megabytes(child)
        seconds = time.perf_counter() - start
    tables.row(label, f"{seconds:.0f}", f"{peak:,.0f}", tables.at_most(round(bound), [peak]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    source, bound = path_and_bound(parser.parse_args().model, "q4")
    gguf, gguf_bound = path_and_bound(llama_cpp.make_gguf(source, "Q4_K_M"))
    tables.header("Work", "Seconds", "Peak MB", "Target")
    answer = ("Hello", "--max-tokens", 8)
    report("First load, quantizing to `q4`", bound, "run", source, *answer, "-q", "q4")
    report("First load of Q4_K_M", gguf_bound, "run", gguf, *answer)
    small = llama_cpp.make_gguf(locate(_CODEBOOK_MODEL), "IQ3_S")
    report("First load of 1.7B at IQ3_S", bound_for(small.stat().st_size), "run", small, *answer)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        text.write_text("\n".join(topics.values()), "utf-8")
        convert = ("convert", source, "-q", "q4", "-o", Path(folder, "model.gguf"), "--force")
        report("Converting to `q4`", bound, *convert)
        report("The same, calibrated", bound, *convert, "--calibration", text)


if __name__ == "__main__":
    main()
