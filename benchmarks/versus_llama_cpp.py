"""Decode and prefill rates beside llama.cpp's, in interleaved runs.

llama-bench times the model alone. tokenmill is timed through its public API, so its figures also
pay for scheduling, sampling and detokenizing. llama.cpp gets its better attention setting.
"""

import argparse
import random
import statistics
import time

from benchmarks import llama_cpp
from benchmarks.machine import MODEL, processor, spread
from tokenmill import Engine
from tokenmill.api.opening import open_model
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.weights import WeightLayout

PREFILL_TOKENS = 512
DECODE_TOKENS = 128
PEER_FORMATS = {"q4": "Q4_0", "q8": "Q8_0"}


def measure(engine: Engine, generator: random.Random) -> dict[str, float]:
    def seconds(prompt_tokens: int, max_tokens: int) -> float:
        engine.reset()
        prompt = [generator.randrange(1000, 30000) for _ in range(prompt_tokens)]
        start = time.perf_counter()
        reply = engine.completions.create(
            prompt=prompt, max_tokens=max_tokens, ignore_eos=True, temperature=0
        )
        elapsed = time.perf_counter() - start
        assert reply.usage.completion_tokens == max_tokens
        assert reply.usage.prompt_tokens_details.cached_tokens == 0
        return elapsed

    seconds(PREFILL_TOKENS, 1)  # The same warm-up as llama-bench's.
    return {
        "prefill": PREFILL_TOKENS / seconds(PREFILL_TOKENS, 1),
        "decode": DECODE_TOKENS / seconds(1, DECODE_TOKENS),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", choices=PEER_FORMATS, default="q4")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    backend = CpuBackend(arguments.threads)
    model = open_model(arguments.model, arguments.quantization)
    llama_cpp.forget_build_from_another_processor(processor())
    gguf = llama_cpp.make_gguf(model.path, PEER_FORMATS[arguments.quantization], pure=True)
    weight_bytes = WeightLayout(model.plan.weights, model.weights).size

    ours, theirs, bandwidths = [], [], []
    generator = random.Random(0)
    engine = Engine(arguments.model, quantization=arguments.quantization, threads=backend.threads)
    with engine:
        for _ in range(arguments.rounds):
            theirs.append(llama_cpp.measure(gguf, backend.threads, PREFILL_TOKENS, DECODE_TOKENS))
            ours.append(measure(engine, generator))
            bandwidths.append(backend.measure_bandwidth())

    print(f"\n{processor()}; {backend.description}")
    print(f"{arguments.model} at {arguments.quantization}; llama-cpp-python {llama_cpp.VERSION}")
    print(f"Median and range of {arguments.rounds} interleaved rounds.\n")
    print("| Work | tokenmill, tokens/s | llama.cpp, tokens/s | Ratio |\n|---|---|---|---|")
    for work, tokens in (("decode", DECODE_TOKENS), ("prefill", PREFILL_TOKENS)):
        own = [rates[work] for rates in ours]
        by_setting = zip(*(rates[work] for rates in theirs), strict=True)
        peer = max(by_setting, key=statistics.median)
        ratios = [a / b for a, b in zip(own, peer, strict=True)]
        print(f"| {work} of {tokens} | {spread(own)} | {spread(peer)} | {spread(ratios, 2)} |")

    reached = weight_bytes * statistics.median(rates["decode"] for rates in ours)
    share = reached / statistics.median(bandwidths)
    print(f"\nMemory bandwidth: {spread([rate / 1e9 for rate in bandwidths], 1)} GB/s.")
    print(f"Decoding reads weights at {reached / 1e9:.1f} GB/s: {share:.0%} of the median.")


if __name__ == "__main__":
    main()
