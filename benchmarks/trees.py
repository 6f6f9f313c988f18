"""Tokens a step and decoding rates for trees of drafts of several widths, in interleaved runs."""

import argparse
from collections import defaultdict

from benchmarks import tables
from benchmarks.machine import MODEL
from benchmarks.speculation import DRAFT, PROMPTS, rate
from benchmarks.tables import spread
from tokenmill import Engine, EngineConfig

WIDTHS = (1, 2, 4)


def open_engine(arguments: argparse.Namespace, **settings) -> Engine:
    config = EngineConfig(mode="interactive", verbose=False, **settings)
    return Engine(arguments.model, arguments.device, quantization="q4", engine_config=config)


def counts_a_step(engine: Engine) -> tuple[float, float]:
    """The tokens made and the tokens drafted, for each step that decodes."""
    metrics = engine.metrics()
    steps = metrics["decode_tokens_sum"] - metrics["accepted_draft_tokens_sum"]
    return metrics["decode_tokens_sum"] / steps, metrics["draft_tokens_sum"] / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft-model", default=DRAFT, help="a smaller model, or a head")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--depth", type=int, default=2, help="spec_draft_length; 0 adapts")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--prompts", type=int, default=2, choices=range(1, 5))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    plain = open_engine(arguments, speculative_mode="disable")
    drafts = {"additional_models": [arguments.draft_model], "spec_draft_length": arguments.depth}
    engines = {width: open_engine(arguments, spec_tree_width=width, **drafts) for width in WIDTHS}
    prompts = PROMPTS["chat"][: arguments.prompts]
    speedups = defaultdict(list)
    for number in range(arguments.rounds):
        plain_rate, plain_texts = rate(plain, prompts, False, str(number), arguments.temperature)
        for width, engine in engines.items():
            own_rate, texts = rate(engine, prompts, False, str(number), arguments.temperature)
            assert texts == plain_texts, f"a tree of width {width} has changed a reply"
            speedups[width].append(own_rate / plain_rate)

    tables.header("Width", "Drafted a step", "Tokens a step", "Multiple of the plain rate")
    for width, engine in engines.items():
        made, drafted = counts_a_step(engine)
        tables.row(width, f"{drafted:.1f}", f"{made:.2f}", spread(speedups[width], 2))


if __name__ == "__main__":
    main()
