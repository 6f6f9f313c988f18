"""Decoding rates with drafts beside those without, over fixed prompts, in interleaved runs."""

import argparse
import inspect
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

from benchmarks.machine import processor, spread
from tokenmill import Engine, EngineConfig

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 80

_FUNCTION = """def merge_ranges(ranges):
    result = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        else:
            result.append((start, end))
    return result
"""
_LIBRARY_FUNCTION = inspect.getsource(textwrap.indent)
_CHAT = [
    "Why is the sky blue?",
    "Give me some advice for my first week in a new job.",
    "Describe how a bill becomes a law.",
    "Write a short story about a lighthouse keeper.",
]
PROMPTS = {
    "editing code": [
        f"Rename `result` to `merged`, and give the whole function:\n```python\n{_FUNCTION}```",
        f"Add type hints, and give the whole function:\n```python\n{_LIBRARY_FUNCTION}```",
    ],
    "quoting": [
        f"Repeat this text word for word:\n\n{' '.join(topics[topic].split()[3:100])}"
        for topic in ("exceptions", "truth")
    ],
    "chat": _CHAT,
    "new code": [
        "Write a Python function that checks whether a number is prime.",
        "Write a JavaScript class for a stack, with push, pop and peek.",
        "Write a SQL query that finds the three best paid employees of each department.",
    ],
    "16 streams": [
        f"{question} Answer for a {age}-year-old." for question in _CHAT for age in (6, 12, 30, 80)
    ],
}
MODES = {
    "plain": {"speculative_mode": "disable"},
    "lookup": {},
    "draft model": {"additional_models": [DRAFT]},
}


def rate(
    engine: Engine, prompts: list[str], together: bool, salt: str, temperature: float = 0
) -> tuple[float, list[str]]:
    """Of whole requests, whose prompts the model has cached and the draft model has not."""

    def answer(prompt: str, tokens: int):
        messages = [{"role": "user", "content": prompt}]
        return engine.chat.completions.create(
            messages=messages, temperature=temperature, seed=0, max_tokens=tokens, cache_salt=salt
        )

    for prompt in prompts:
        answer(prompt, 1)
    with ThreadPoolExecutor(len(prompts) if together else 1) as pool:
        start = time.perf_counter()
        replies = list(pool.map(answer, prompts, [TOKENS // (3 if together else 1)] * len(prompts)))
        seconds = time.perf_counter() - start
    tokens = sum(reply.usage.completion_tokens for reply in replies)
    return tokens / seconds, [reply.choices[0].message.content for reply in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    engines = {
        name: Engine(
            TARGET,
            quantization="q4",
            engine_config=EngineConfig(max_num_sequence=16, verbose=False, **config),
        )
        for name, config in MODES.items()
    }
    print(f"{processor()}; {engines['plain'].device}; {arguments.rounds} rounds\n")
    print("| Prompts | Plain, tokens/s | With lookup | With the draft model |\n" + "|---" * 4 + "|")
    for name in arguments.only:
        together = name == "16 streams"
        turns = [PROMPTS[name]] if together else [[prompt] for prompt in PROMPTS[name]]
        rates: dict[str, list[float]] = {mode: [] for mode in MODES}
        for number in range(arguments.rounds):
            seconds_a_token = dict.fromkeys(MODES, 0.0)
            for prompts in turns:
                results = {
                    mode: rate(engine, prompts, together, str(number))
                    for mode, engine in engines.items()
                }
                for mode, (own, texts) in results.items():
                    assert texts == results["plain"][1], f"{mode} has changed a reply"
                    seconds_a_token[mode] += 1 / own / len(turns)
            for mode, seconds in seconds_a_token.items():
                rates[mode].append(1 / seconds)
        plain = rates.pop("plain")
        ratios = [
            spread([a / b for a, b in zip(own, plain, strict=True)], 2) for own in rates.values()
        ]
        print(f"| {name} | {spread(plain, 1)} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
