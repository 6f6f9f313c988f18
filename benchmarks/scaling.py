"""How Python's time and memory grow with ten times the prompt, the output or the queue.

A stand-in writes a given text in place of the model, whose arithmetic would hide all else. Time is
the process's CPU time in the quickest round, and memory the peak that tracemalloc sees.
"""

import argparse
import json
import random
import re
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks import tables
from tokenmill import Engine, EngineConfig

PROMPT_TOKENS, OUTPUT_TOKENS, QUEUE = 1000, 200, 100
VOCABULARY, WIDTH, WINDOW = 4096, 32, 32768
WORDS = re.findall(r"[a-z]+", " ".join(topics.values()))
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{# </think> #}"
)
TEXTS = {"type": "array", "items": {"type": "string"}}
SAVE = {"name": "save", "parameters": {"properties": {"texts": TEXTS}, "required": ["texts"]}}

Run = Callable[[], object]


def make_model(folder: Path) -> None:
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "max_position_embeddings": WINDOW}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1}
    config |= {"num_hidden_layers": 1, "tie_word_embeddings": True, "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (VOCABULARY, WIDTH), "norm": WIDTH}
    shapes |= {f"layers.0.{name}_layernorm": WIDTH for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    tensors = {f"model.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(WORDS), "\ufffd\n" * 99], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


class StandIn:
    """An engine whose steps compute nothing, and give the tokens of a script."""

    def __init__(self, folder: Path, **config: object) -> None:
        config = {"speculative_mode": "disable", "max_total_sequence_length": 2 * WINDOW} | config
        self.engine = Engine(folder, threads=1, engine_config=EngineConfig(verbose=False, **config))
        self.engine._slot.get().loop.core._executor.step = self._step
        self.will_write(prose(50))

    def will_write(self, text: str) -> None:
        self._script = np.array(self.engine.tokenizer.encode(text))
        self.rewind()

    def rewind(self) -> None:
        self._start = None
        self.engine.reset()

    def _step(self, batch, sampling):
        result, given = sampling.empty_result(), sampling.params["given_token"]
        positions = sampling.params["position"]
        if self._start is None and (given < 0).any():
            self._start = positions[given < 0][0]
        chosen = self._script.take(positions - (self._start or 0), mode="wrap")
        result["token"][:, 0] = np.where(given < 0, chosen, given)
        return result


def prose(words: int, start: int = 0) -> str:
    return " ".join(WORDS[start : start + words])


def records(words: int) -> str:
    return json.dumps([prose(4, start) for start in range(0, words, 4)])


def thoughts_and_call(words: int) -> str:
    call = f'[{{"name": "save", "arguments": {{"texts": {records(words)}}}}}]'
    return f"<think>\n{prose(words // 3)}</think>\n\n<tool_call>{call}"


def one_prompt(model: StandIn, scale: int, **options: object) -> Run:
    prompt = prose(scale * PROMPT_TOKENS)
    return partial(model.engine.completions.create, prompt=prompt, max_tokens=1, **options)


def conversation(model: StandIn, scale: int) -> Run:
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": prose(16, start)}
        for number, start in enumerate(range(0, scale * PROMPT_TOKENS, 32))
    ]
    return partial(model.engine.chat.completions.create, messages=messages, max_tokens=1)


def output(
    model: StandIn, scale: int, write: Callable[[int], str] = prose, **options: object
) -> Run:
    tokens = scale * OUTPUT_TOKENS
    model.will_write(write(tokens))

    def run() -> None:
        create = model.engine.chat.completions.create
        reply = create(messages=HELLO, max_tokens=tokens, **options)
        assert reply.usage.completion_tokens == tokens

    return run


def beside_waiting_prompt(model: StandIn, scale: int) -> Run:
    """The second prompt starts as the first does, and the pool cannot hold both."""
    shared, tokens = [5] * scale * PROMPT_TOKENS, scale * OUTPUT_TOKENS
    # The second fills the window at any scale, and so gets one token.
    prompts = [shared + [6] * 32, (shared + [7] * WINDOW)[: WINDOW - 1]]
    return partial(model.engine.completions.create, prompt=prompts, max_tokens=tokens)


def queued_chats(scale: int) -> list[list[dict[str, str]]]:
    generator = random.Random(0)
    starts = (generator.randrange(len(WORDS) - 20) for _ in range(scale * QUEUE))
    return [[{"role": "user", "content": prose(20, start)}] for start in starts]


def queue(model: StandIn, scale: int) -> Run:
    batch = model.engine.chat.completions.batch
    return partial(batch, queued_chats(scale), max_tokens=2, progress=False)


def aborted_queue(model: StandIn, scale: int) -> Run:
    chats, engine = queued_chats(scale), model.engine
    core = engine._slot.get().loop.core

    def run() -> None:
        core.step = lambda: time.sleep(0.01)  # All of them stay in the queue.
        streams = [
            engine.chat.completions.create(messages=chat, stream=True, request_id=str(number))
            for number, chat in enumerate(chats)
        ]
        for number in reversed(range(len(chats))):
            engine.abort(str(number))
        assert all(next(stream).choices[0].finish_reason == "abort" for stream in streams)
        del core.step

    return run


DRAFTS = {"speculative_mode": "ngram", "spec_draft_length": 2}
PENALTIES = {"frequency_penalty": 0.5, "repetition_penalty": 1.1}
SCHEMA = {"write": records, "response_format": {"type": "json_object", "schema": TEXTS}}
TOOLS = {"write": thoughts_and_call, "tools": [{"type": "function", "function": SAVE}]}
STOPS = [f" {word} STOP" for word in sorted(set(WORDS))[:: len(set(WORDS)) // 16]]
# Each has the settings of its engine, and a way to prepare a run at a scale.
CASES = {
    "Prompt": ({}, one_prompt),
    "Prompt, echoed with logprobs": ({}, partial(one_prompt, echo=True, logprobs=1)),
    "Prompt of many turns": ({}, conversation),
    "Output": ({}, output),
    "Output with stop strings": ({}, partial(output, stop=STOPS)),
    "Output with penalties": ({}, partial(output, **PENALTIES)),
    "Output with logprobs": ({}, partial(output, logprobs=True, top_logprobs=2)),
    "Output of reasoning and a call": ({}, partial(output, **TOOLS)),
    "Output under a schema": ({}, partial(output, **SCHEMA)),
    "Output with drafts, penalties and a schema": (DRAFTS, partial(output, **PENALTIES, **SCHEMA)),
    "Output of U+FFFD": ({}, partial(output, write=lambda count: "\ufffd" * count)),
    "Output of blank reasoning": ({}, partial(output, write=lambda n: "<think>" + "\n" * n)),
    "Output while a prompt waits": ({"max_total_sequence_length": WINDOW}, beside_waiting_prompt),
    "Queue": ({}, queue),
    "Queue, aborted": ({}, aborted_queue),
}


def measure(model: StandIn, run: Run, rounds: int) -> tuple[float, float]:
    """Milliseconds and megabytes."""
    seconds = []
    for _ in range(rounds):
        model.rewind()
        start = time.process_time()
        run()
        seconds.append(time.process_time() - start)
    model.rewind()
    tracemalloc.start()
    run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return 1000 * min(seconds), peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="Run the cases whose name has this text.")
    arguments = parser.parse_args()

    tables.header(
        "Case", "ms", "At ten times the size", "Growth", "MB", "At ten times the size", "Growth"
    )
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder))
        for name, (config, prepare) in CASES.items():
            if arguments.only not in name:
                continue
            model = StandIn(Path(folder), **config)
            with model.engine:
                prepare(model, 1)()  # Builds validators and compiles grammars.
                (ms, mb), (more_ms, more_mb) = (
                    measure(model, prepare(model, scale), arguments.rounds) for scale in (1, 10)
                )
            times = f"{ms:.0f}", f"{more_ms:,.0f}", f"{more_ms / ms:.1f}"
            tables.row(name, *times, f"{mb:.2f}", f"{more_mb:.2f}", f"{more_mb / mb:.1f}")


if __name__ == "__main__":
    main()
