"""A mixture of experts beside a dense model that reads as many weights, in interleaved runs.

Both have random weights, with layers of the shape of Qwen3-30B-A3B but fewer experts and layers.
The vocabulary is small, so that the output head does not hide the difference.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models

from benchmarks.machine import WITHOUT_DRAFTS, processor, spread
from tokenmill import Engine

EXPERTS, CHOSEN, EXPERT_WIDTH, VOCABULARY = 32, 8, 768, 4096
DECODE_TOKENS = 128
SHARED = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
SHARED |= {"num_hidden_layers": 6, "vocab_size": VOCABULARY}
SETTINGS = {
    "qwen3": {"intermediate_size": CHOSEN * EXPERT_WIDTH},
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "num_experts_per_tok": CHOSEN,
        "moe_intermediate_size": EXPERT_WIDTH,
    },
}


def make_model(family: str, folder: Path) -> Path:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHARED, **SETTINGS[family])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    words = models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


def step_milliseconds(engine: Engine, seed: int) -> float:
    """The tokens are drawn at random, so that the choice of experts keeps changing."""
    start = time.perf_counter()
    engine.completions.create(prompt=[1], max_tokens=DECODE_TOKENS, ignore_eos=True, seed=seed)
    return 1000 * (time.perf_counter() - start) / DECODE_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", default="q4")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as root:
        dense, mixture = (
            Engine(
                make_model(family, Path(root, family)),
                quantization=arguments.quantization,
                engine_config=WITHOUT_DRAFTS,
            )
            for family in SETTINGS
        )
    pairs = [
        (step_milliseconds(dense, seed), step_milliseconds(mixture, seed))
        for seed in range(arguments.rounds)
    ]
    print(f"\n{processor()}; {dense.device}; {arguments.quantization}; {arguments.rounds} rounds")
    print("| Dense, ms a token | Experts, ms a token | Ratio |\n|---|---|---|")
    columns = [*zip(*pairs, strict=True), [own / other for other, own in pairs]]
    print(f"| {' | '.join(spread(column, 2) for column in columns)} |")


if __name__ == "__main__":
    main()
