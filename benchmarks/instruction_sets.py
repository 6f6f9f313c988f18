"""Prompts of several lengths on each of the processor's instruction sets, in interleaved rounds.

The lengths lie on both sides of those at which AMX and i8mm take over.
"""

import argparse
import os
import random
import time

from benchmarks import tables
from benchmarks.machine import MODEL, WITHOUT_DRAFTS
from benchmarks.tables import spread
from tokenmill import Engine
from tokenmill.native import _native


def open_engine(arguments: argparse.Namespace, instruction_set: str) -> Engine:
    os.environ["TOKENMILL_ISA"] = instruction_set
    quantization = arguments.quantization or (None if arguments.model.endswith(".gguf") else "q4")
    engine = Engine(arguments.model, quantization=quantization, engine_config=WITHOUT_DRAFTS)
    tokens_a_second(engine, 8)  # Warms it up.
    return engine


def tokens_a_second(engine: Engine, tokens: int) -> float:
    prompt = random.choices(range(100, 10_000), k=tokens)  # so that no prefix is cached
    start = time.perf_counter()
    engine.completions.create(prompt=prompt, max_tokens=1)
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--quantization", help="such as bf16 or q6; q4 unless the model is a GGUF file"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 7, 8, 15, 16, 23, 24, 96])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    # The portable kernels would take most of the time.
    names = _native.supported_instruction_sets()[1:] or ["portable"]
    engines = [open_engine(arguments, name) for name in names]
    tables.header("Prompt tokens", *(f"`{name}`, tokens/s" for name in names))
    for tokens in arguments.tokens:
        rounds = [
            [tokens_a_second(engine, tokens) for engine in engines] for _ in range(arguments.rounds)
        ]
        tables.row(tokens, *map(spread, zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
