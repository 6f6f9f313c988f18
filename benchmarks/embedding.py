"""Sentences a second beside sentence-transformers, in interleaved runs.

Both sides get the texts and return vectors, so both pay for tokenizing. sentence-transformers
sorts the texts by length, and gets the best of several batch sizes.
"""

import argparse
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import sentence_transformers
import torch
from sentence_transformers import SentenceTransformer

from benchmarks import tables
from benchmarks.tables import spread
from tokenmill import Engine
from tokenmill.backends.cpu.backend import CpuBackend

BATCH_SIZES = (8, 16, 32, 64)


def mixed_sentences(count: int) -> list[str]:
    """From the Python language reference."""
    text = " ".join(" ".join(topics.values()).split())
    sentences = {part for part in re.split(r"(?<=\.) ", text) if 15 <= len(part) <= 600}
    return random.Random(0).sample(sorted(sentences), count)


def embed(engine: Engine, texts: list[str]) -> np.ndarray:
    reply = engine.embeddings.create(input=texts, truncate=True)
    return np.array([row.embedding for row in reply.data], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sentences", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    backend, texts = CpuBackend(), mixed_sentences(arguments.sentences)
    torch.set_num_threads(backend.threads)
    peer = SentenceTransformer(arguments.model, device="cpu")
    engines = {
        f"tokenmill, {name or 'unquantized'}": Engine(arguments.model, quantization=name)
        for name in (None, "q8")
    }
    runs: dict[object, Callable[[], np.ndarray]] = {
        size: partial(peer.encode, texts, batch_size=size) for size in BATCH_SIZES
    }
    runs |= {name: partial(embed, engine, texts) for name, engine in engines.items()}
    vectors = {name: run() for name, run in runs.items()}
    rates: dict[object, list[float]] = {name: [] for name in runs}
    for _ in range(arguments.rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            rates[name].append(len(texts) / (time.perf_counter() - start))

    best = max(BATCH_SIZES, key=lambda size: statistics.median(rates[size]))
    tables.peer("sentence-transformers", sentence_transformers.__version__)
    tables.header("Engine", "Sentences/s", "Ratio", "Lowest cosine")
    tables.row(f"sentence-transformers, in batches of {best}", spread(rates[best]), "", "")
    for name in engines:
        cosine = (vectors[name] * vectors[best]).sum(axis=1).min()
        leads = tables.ratios(rates[name], rates[best])
        tables.row(name, spread(rates[name]), spread(leads, 2), f"{cosine:.6f}")
    lengths = [len(engines[name].tokenizer.encode(text)) for text in texts]
    tables.note(f"The {len(texts)} sentences have {spread(lengths)} tokens.")


if __name__ == "__main__":
    main()
