"""A Llama-8B shape with random weights on a GPU, beside transformers. It needs no network."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import tokenizers
import torch
import transformers

from tokenmill.backends.select import open_backend
from tokenmill.config.engine import EngineConfig
from tokenmill.contracts.backend import WeightPart
from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.request import EngineRequest, SamplingParams
from tokenmill.engine.core import CoreSettings, EngineCore
from tokenmill.ir.plan import ModelPlan
from tokenmill.loading.sizing import size_engine
from tokenmill.models.config import Overrides
from tokenmill.models.family import plan_model
from tokenmill.quant.formats import Matrix
from tokenmill.quant.quantize import quantize
from tokenmill.quant.recipes import RECIPES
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
PROMPT_TOKENS = 128
MANY = 64
_SLAB_ROWS = 1024


class RandomWeights:
    """Every matrix of a width repeats one slab, which makes them quick to make."""

    description = "random weights"

    def __init__(self, plan: ModelPlan, quantization: str) -> None:
        self._plan, self._format = plan, RECIPES[quantization].layers
        self._slab = cache(self._make_slab)

    def digest(self) -> None:
        return None

    def vector(self, name: str) -> np.ndarray:
        return np.ones(self._plan.weights[name].rows, np.float32)

    def parts(self, name: str) -> list[WeightPart]:
        spec = self._plan.weights[name]

        def slabs() -> Iterator[Matrix]:
            for start in range(0, spec.rows, _SLAB_ROWS):
                yield self._slab(spec.columns).take(slice(spec.rows - start))

        return [WeightPart(spec.rows, self._format, slabs)]

    def _make_slab(self, columns: int) -> Matrix:
        values = np.random.default_rng(columns).normal(0, 0.02, (_SLAB_ROWS, columns))
        return quantize(values.astype(np.float32), self._format)


class Ours:
    """The engine's whole step: scheduling, the model, sampling and detokenizing."""

    def __init__(self, shape: dict, device: str, quantization: str) -> None:
        plan = plan_model(shape | {"model_type": "llama"}, "the benchmark", Overrides())
        weights, backend = RandomWeights(plan, quantization), open_backend(device, None)
        config = EngineConfig(
            mode="server", max_num_sequence=MANY, max_total_sequence_length=MANY * 320
        )
        sizing = size_engine(
            config,
            plan,
            backend.available_memory(),
            lambda limits: backend.footprint(plan, weights, limits.capacity),
            None,
        )
        words = {f"w{token}": token for token in range(plan.vocabulary_size)}
        tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")))
        executor = backend.load(plan, weights, sizing.limits.capacity)
        self._core = EngineCore(
            executor, tokenizer, CoreSettings(sizing.limits, sizing.context_window, False)
        )
        # A step reads one row of the embedding, which is as large as the head.
        table = plan.vocabulary_size * shape["hidden_size"]
        values = sum(spec.rows * (spec.columns or 1) for spec in plan.weights.values())
        self.bytes_a_step = sizing.footprint.weights * (1 - table / values)

    def generate(self, prompts: np.ndarray, tokens: int) -> None:
        sampling = SamplingParams({"temperature": 0}, max_tokens=tokens)
        for number, prompt in enumerate(prompts.tolist()):
            self._core.add(EngineRequest(str(number), [Prompt(prompt)], sampling), time.monotonic())
        while self._core.has_work:
            self._core.step()
            for update in self._core.take_updates():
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


def decode_rates(engines: dict, streams: int, tokens: int, rounds: int) -> dict[str, float]:
    """Medians of interleaved rounds, after one that compiles. The prompts' time is taken off."""
    prompts = np.random.default_rng(0).integers(1, SMALL["vocab_size"], (streams, PROMPT_TOKENS))
    rates = {name: [] for name in engines}
    for _ in range(rounds + 1):
        for name, engine in engines.items():
            short, long = (
                seconds_of(partial(engine.generate, prompts, n)) for n in (1, 1 + tokens)
            )
            rates[name].append(streams * tokens / (long - short))
    return {name: statistics.median(own[1:]) for name, own in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="only to see that this program runs")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shape, name = SMALL if arguments.small else LLAMA_8B, arguments.device
    device = torch.device(name.replace("torch-", "").replace("rocm", "cuda"))
    measure = partial(decode_rates, tokens=arguments.tokens, rounds=arguments.rounds)

    limit = bandwidth(device, 1 << (24 if arguments.small else 32))
    print(f"{open_backend(name, None).description}, which reads {limit / 1e9:.0f} GB/s")
    engines = {"bf16": Ours(shape, name, "bf16"), "q4": Ours(shape, name, "q4")}
    engines["transformers"] = Theirs(shape, device)
    gc.freeze()  # As the server does.
    one, many = measure(engines, 1), measure(engines, MANY)
    print(f"\n| Tokens/s | 1 stream | {MANY} streams |\n|---|---|---|")
    for label in engines:
        print(f"| {label} | {one[label]:.0f} | {many[label]:.0f} |")
    share = one["bf16"] * engines["bf16"].bytes_a_step / limit
    print(f"\nShare of the bandwidth: {share:.0%} (target 75%)")
    print(f"4 bits over bf16: {one['q4'] / one['bf16']:.2f} (target 2)")
    print(f"{MANY} streams over transformers: {many['bf16'] / many['transformers']:.2f} (target 4)")


if __name__ == "__main__":
    main()
