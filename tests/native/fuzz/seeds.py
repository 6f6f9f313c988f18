"""Writes the fuzzer's first inputs into a folder: the stored samples, and some tiny families."""

import sys
import tempfile
from pathlib import Path

from tests.support.commands import tokenmill
from tests.support.families import FAMILIES
from tokenmill.backends.cpu.records import HEADER

SAMPLES = Path(__file__).parents[2] / "compatibility" / "samples"
# Between them they have the options of attention and the recurrences that the samples lack.
CACHE_FORMATS = {
    "gemma2": "q4",
    "bloom": "q8",
    "gpt_oss": "auto",
    "llama4_text": "f16",
    "deepseek_v2": "q8",
    "qwen3_next": "auto",
    "granitemoehybrid": "auto",
    "rwkv7": "auto",
    "deepseek_v4": "auto",
    "modernbert": "auto",
    "mpnet": "auto",
}


def add_seed(corpus, package):
    records = (package / "model.bin").read_bytes()[HEADER.size :]
    (corpus / package.name).write_bytes(b"\0" + records)


def main(corpus):
    corpus.mkdir(parents=True)
    for model_bin in SAMPLES.glob("packages-*/*/model.bin"):
        add_seed(corpus, model_bin.parent)
    for family, cache in CACHE_FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            model, package = FAMILIES[family].make(Path(folder)), Path(folder, family)
            sizes = "--max-single-sequence-length", 64, "--kv-cache-dtype", cache
            tokenmill("package", model, "-q", "q4", "-o", package, *sizes)
            add_seed(corpus, package)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
