"""Decoding rates with drafts beside those without, over fixed prompts, in interleaved runs."""

import argparse
import inspect
import textwrap
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

from benchmarks import llama_cpp, tables
from benchmarks.agent_tasks import FIRST_TASK, SECOND_TASK, SYSTEM, Task
from benchmarks.tables import spread
from tokenmill import Engine, EngineConfig
from tokenmill.loaders.sources.locate import locate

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
AGENT = "second agent task"
TARGETS = {AGENT: 2.0, "chat": 0.97}
"""For the default mode, as multiples of the plain rate."""
MODES = {
    "plain": {"speculative_mode": "disable"},
    "default": {},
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


def rates_of_prompts(
    engines: dict[str, Engine], name: str, salt: str, count: int
) -> dict[str, float]:
    together = name == "16 streams"
    turns = [PROMPTS[name]] if together else [[prompt] for prompt in PROMPTS[name][:count]]
    seconds_a_token = dict.fromkeys(engines, 0.0)
    for prompts in turns:
        results = {mode: rate(own, prompts, together, salt) for mode, own in engines.items()}
        for mode, (own, texts) in results.items():
            assert texts == results["plain"][1], f"{mode} has changed a reply"
            seconds_a_token[mode] += 1 / own / len(turns)
    return {mode: 1 / seconds for mode, seconds in seconds_a_token.items()}


def decoding_rates(engines: dict[str, Engine], task: Task, salt: str) -> dict[str, float]:
    """Over a conversation, whose turns the engines take one after another."""
    before = {mode: totals(engine) for mode, engine in engines.items()}
    messages = [{"role": "system", "content": SYSTEM}]
    for text, tokens in task.turns:
        messages.append({"role": "user", "content": text})
        request = {"messages": messages, "temperature": 0, "max_tokens": tokens, "cache_salt": salt}
        replies = (engine.chat.completions.create(**request) for engine in engines.values())
        reply, *others = {own.choices[0].message.content for own in replies}
        assert not others, "drafts have changed a reply"
        messages.append({"role": "assistant", "content": reply})
    spent = {mode: totals(engine) - before[mode] for mode, engine in engines.items()}
    return {
        mode: own["decode_tokens_sum"] / own["engine_decode_time_sum"]
        for mode, own in spent.items()
    }


def totals(engine: Engine) -> Counter[str]:
    names = ("decode_tokens_sum", "accepted_draft_tokens_sum", "engine_decode_time_sum")
    metrics = engine.metrics()
    return Counter({name: metrics[name] for name in names})


def tokens_a_step(counts: Counter[str]) -> float:
    """Of one stream. It depends little on the machine's load."""
    tokens = counts["decode_tokens_sum"]
    return tokens / (tokens - counts["accepted_draft_tokens_sum"])


def measure(engines: dict[str, Engine], name: str, rounds: int, prompts: int) -> list[str]:
    """The cells of a row. Each round has a cache salt of its own, so it has seen no other."""
    rates: dict[str, list[float]] = defaultdict(list)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with_drafts = {mode: engine for mode, engine in engines.items() if mode != "plain"}
    for number in range(rounds):
        salt = f"{name} {number}"
        if name == AGENT:
            decoding_rates(with_drafts, FIRST_TASK, salt)
        before = {mode: totals(engine) for mode, engine in engines.items()}
        if name == AGENT:
            found = decoding_rates(engines, SECOND_TASK, salt)
        else:
            found = rates_of_prompts(engines, name, salt, prompts)
        for mode, engine in engines.items():
            rates[mode].append(found[mode])
            counts[mode].update(totals(engine) - before[mode])
    cells = [spread(rates["plain"], 1)]
    for mode in with_drafts:
        gains = tables.ratios(rates[mode], rates["plain"])
        cells += [spread(gains, 2), f"{tokens_a_step(counts[mode]):.2f}"]
        if mode == "default":
            cells.append(tables.at_least(TARGETS[name], gains) if name in TARGETS else "")
    return cells


def main() -> None:
    rows, modes = [AGENT, *PROMPTS], list(MODES)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help=f"a GGUF file, or a model for q4; {TARGET} at Q4_K_M by default"
    )
    parser.add_argument("--only", nargs="+", choices=rows, default=[AGENT, "editing code", "chat"])
    parser.add_argument("--modes", nargs="+", choices=modes, default=["default"])
    parser.add_argument("--prompts", type=int, default=2, help="the most of each kind")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    model = arguments.model or str(llama_cpp.make_gguf(locate(TARGET), "Q4_K_M"))
    engines = {
        name: Engine(
            model,
            quantization=None if model.endswith(".gguf") else "q4",
            threads=arguments.threads,
            engine_config=EngineConfig(max_num_sequence=16, verbose=False, **MODES[name]),
        )
        for name in ("plain", *arguments.modes)
    }
    headings = ["Prompts", "Plain, tokens/s"]
    for mode in arguments.modes:
        headings += [f"{mode.capitalize()}, as a multiple", "Tokens a step"]
        headings += ["Target"] * (mode == "default")
    tables.header(*headings)
    for name in arguments.only:
        tables.row(name.capitalize(), *measure(engines, name, arguments.rounds, arguments.prompts))


if __name__ == "__main__":
    main()
