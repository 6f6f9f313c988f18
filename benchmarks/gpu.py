"""A Llama-8B shape with random weights on a GPU, beside transformers. It needs no network.

A mixture of experts is then timed with parts of it on the CPU.
Rates are in tokens a second, and the bandwidth in bytes a second.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
import triton

from tokenmill.backends.select import open_backend
from tokenmill.config.engine import EngineConfig
from tokenmill.contracts.backend import Backend, WeightPart, chunk_tokens_of
from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.request import EngineRequest, SamplingParams
from tokenmill.engine.core import CoreSettings, EngineCore
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import unstacked
from tokenmill.loading.sizing import size_engine
from tokenmill.loading.splitting import split_as_asked
from tokenmill.models.config import Overrides
from tokenmill.models.family import plan_model
from tokenmill.quant.formats import Matrix
from tokenmill.quant.quantize import quantize
from tokenmill.quant.recipes import RECIPES
from tokenmill.system import host
from tokenmill.text.tokenizer import Tokenizer

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
SMALL = LLAMA_8B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 8}
# A sixth of Qwen3-30B-A3B's layers.
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
SMALL_MOE = QWEN3_MOE | SMALL | {"moe_intermediate_size": 64, "num_experts": 16, "head_dim": 32}
SMALL_MOE |= {"num_hidden_layers": 2}
PROMPT_TOKENS = 128
MANY = 64
_SLAB_ROWS = 1024


class RandomWeights:
    """Every matrix of a width repeats one slab, which makes them quick to make."""

    description = "random weights"

    def __init__(self, plan: ModelPlan, quantization: str) -> None:
        self._specs, self._format = unstacked(plan.weights), RECIPES[quantization].layers
        self._slab = cache(self._make_slab)

    def digest(self) -> None:
        return None

    def vector(self, name: str) -> np.ndarray:
        return np.ones(self._specs[name].rows, np.float32)

    def parts(self, name: str) -> list[WeightPart]:
        spec = self._specs[name]

        def slabs() -> Iterator[Matrix]:
            for start in range(0, spec.rows, _SLAB_ROWS):
                yield self._slab(spec.columns).take(slice(spec.rows - start))

        return [WeightPart(spec.rows, self._format, slabs)]

    def _make_slab(self, columns: int) -> Matrix:
        values = np.random.default_rng(columns).normal(0, 0.02, (_SLAB_ROWS, columns))
        return quantize(values.astype(np.float32), self._format)


class Ours:
    """The engine's whole step: scheduling, the model, sampling and detokenizing."""

    def __init__(
        self,
        shape: dict,
        backend: Backend,
        quantization: str,
        cached_tokens: int = MANY * 320,
        split: EngineConfig | None = None,
    ) -> None:
        plan = plan_model({"model_type": "llama"} | shape, "the benchmark", Overrides())
        if split is not None:
            backend = split_as_asked(split, backend, plan, threads=None)
        weights, self._numbers = RandomWeights(plan, quantization), count()
        config = EngineConfig(
            mode="server",
            max_num_sequence=MANY,
            max_total_sequence_length=cached_tokens,
            prefill_chunk_size=chunk_tokens_of(backend),
        )
        sizing = size_engine(
            config,
            plan,
            backend.available_memory(),
            lambda limits: backend.footprint(plan, weights, limits.capacity),
            has_own_memory=backend.has_own_memory,
            available_on_host=host.available_memory(),
        )
        words = {f"w{token}": token for token in range(plan.vocabulary_size)}
        by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        by_word.decoder = tokenizers.decoders.ByteLevel()  # As Llama's, whose texts are cached.
        executor = backend.load(plan, weights, sizing.capacity)
        self.core = EngineCore(
            executor, Tokenizer(by_word), CoreSettings(sizing.limits, sizing.context_window, False)
        )
        # A step reads one row of the embedding, which is as large as the head.
        table = plan.vocabulary_size * shape["hidden_size"]
        values = sum(spec.rows * (spec.columns or 1) for spec in plan.weights.values())
        self.bytes_a_step = sizing.footprint.weights * (1 - table / values)

    def add(self, prompt: list[int], tokens: int) -> None:
        sampling = SamplingParams({"temperature": 0}, max_tokens=tokens)
        request = EngineRequest(str(next(self._numbers)), [Prompt(prompt)], sampling)
        self.core.add(request, time.monotonic())

    def generate(self, prompts: np.ndarray, tokens: int) -> None:
        for prompt in prompts.tolist():
            self.add(prompt, tokens)
        while self.core.has_work:
            self.core.step()
            for update in self.core.take_updates():
                assert update.error is None, update.error
                assert update.stats is None or update.stats.completion_tokens == tokens


class Theirs:
    def __init__(self, shape: dict, device: torch.device) -> None:
        config = transformers.LlamaConfig(**shape, eos_token_id=None, pad_token_id=0)
        with device:
            self._model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16
            ).eval()

    def generate(self, prompts: np.ndarray, tokens: int) -> None:
        inputs = torch.tensor(prompts, device=self._model.device)
        output = self._model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=tokens, do_sample=False
        )
        assert output.cpu().shape == (len(prompts), PROMPT_TOKENS + tokens)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bandwidth(device: torch.device, size: int) -> float:
    """Bytes a second, of the quickest of several reads."""
    data = torch.ones(size // 4, device=device)
    return size / min(seconds_of(lambda: data.sum().item()) for _ in range(8))


def decode_rate(engine: Ours | Theirs, streams: int, tokens: int, rounds: int) -> float:
    """The median of rounds, after one that warms up. The prompts' time is taken off."""
    prompts = np.random.default_rng(0).integers(1, SMALL["vocab_size"], (streams, PROMPT_TOKENS))
    engine.generate(prompts, 4)
    rates = []
    for _ in range(rounds):
        short, long = (seconds_of(partial(engine.generate, prompts, n)) for n in (1, 1 + tokens))
        rates.append(streams * tokens / (long - short))
    return statistics.median(rates)


def prefill_rate(engine: Ours, length: int) -> float:
    prompts = np.random.default_rng(0).integers(1, SMALL["vocab_size"], (4, length))
    return max(prompts.size / seconds_of(partial(engine.generate, prompts, 1)) for _ in range(2))


def measure(make: Callable[[], Ours | Theirs], arguments: argparse.Namespace) -> dict[str, float]:
    """One engine is loaded at a time, so that a card of 24 GB is enough."""
    start, compiled = time.perf_counter(), []
    engine = make()
    figures = {"seconds to load": time.perf_counter() - start}
    triton.knobs.runtime.jit_post_compile_hook = lambda **facts: compiled.append(facts["repr"])
    for name, streams in (("one stream", 1), ("many streams", MANY)):
        figures[name] = decode_rate(engine, streams, arguments.tokens, arguments.rounds)
    if isinstance(engine, Ours):
        figures["prefill"] = prefill_rate(engine, PROMPT_TOKENS if arguments.small else 4096)
        figures["bytes a step"] = engine.bytes_a_step
        figures["kernels compiled under traffic"] = len(compiled)
    del engine
    gc.collect()
    torch.cuda.empty_cache()
    return figures


def measure_splits(arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    """A mixture of experts at 4 bits, with more and more of it on the CPU."""
    shape = SMALL_MOE if arguments.small else QWEN3_MOE
    splits = {
        "all on the GPU": EngineConfig(gpu_layers=-1),
        "experts on the CPU": EngineConfig(cpu_moe=True),
        "half of the layers on the CPU": EngineConfig(gpu_layers=shape["num_hidden_layers"] // 2),
    }
    for label, split in splits.items():
        engine = Ours(shape, open_backend(arguments.device, None), "q4", split=split)
        one_stream = decode_rate(engine, 1, arguments.tokens, arguments.rounds)
        prefill = prefill_rate(engine, PROMPT_TOKENS if arguments.small else 512)
        yield label, {"one stream": one_stream, "prefill": prefill}
        del engine
        gc.collect()
        torch.cuda.empty_cache()


def targets(figures: dict) -> dict[str, dict]:
    """Those that the figures so far decide."""
    half, found = figures["bf16"], {}
    share = half["one stream"] * half["bytes a step"] / figures["bandwidth"]
    found["one stream's share of the bandwidth"] = share, 0.8
    if quantized := figures.get("q4"):
        found["4 bits over bf16"] = quantized["one stream"] / half["one stream"], 2.5
    if theirs := figures.get("transformers"):
        found["many streams over transformers"] = half["many streams"] / theirs["many streams"], 5
    for name in ("bf16", "q4"):
        if varying := figures.get(f"{name}, not batch invariant"):
            for load in ("one stream", "many streams", "prefill"):
                ratio = figures[name][load] / varying[load]
                found[f"batch invariant over not, {name}, {load}"] = ratio, 0.9
    return {
        name: {"measured": round(value, 3), "target": target, "is met": bool(value >= target)}
        for name, (value, target) in found.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="only to see that this program runs")
    parser.add_argument("--only-split", action="store_true", help="only the GPU beside the CPU")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="is rewritten after each engine")
    arguments = parser.parse_args()
    shape, name = SMALL if arguments.small else LLAMA_8B, arguments.device
    if arguments.small:
        arguments.tokens, arguments.rounds = 8, 1
    device = torch.device(name.replace("torch-", "").replace("rocm", "cuda"))
    gc.freeze()  # As the server does.
    figures = {
        "card": open_backend(name, None).description,
        "versions": {own.__name__: own.__version__ for own in (torch, triton, transformers)},
        "streams": MANY,
        "bandwidth": bandwidth(device, 1 << (24 if arguments.small else 32)),
    }
    engines = {
        "bf16": partial(Ours, shape, open_backend(name, None), "bf16"),
        "q4": partial(Ours, shape, open_backend(name, None), "q4"),
        "transformers": partial(Theirs, shape, device),
    }
    if device.type == "cuda":
        varying = open_backend(name, None, is_invariant=False)
        for own in ("bf16", "q4"):
            engines[f"{own}, not batch invariant"] = partial(Ours, shape, varying, own)

    def save() -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps(figures, indent=2))

    for label, make in () if arguments.only_split else engines.items():
        figures[label] = measure(make, arguments)
        figures["targets"] = targets(figures)
        save()
    for label, rates in measure_splits(arguments):
        figures.setdefault("split", {})[label] = rates
        save()
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
