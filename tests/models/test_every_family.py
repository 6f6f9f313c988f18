"""Every family agrees with its oracle on both back ends, and is exact under batching."""

import asyncio
import importlib
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.checkpoints import quiet_engine
from tests.support.executors import relative_error
from tests.support.families import FAMILIES
from tests.support.images import about, noise
from tests.support.recorder import Recorder
from tests.support.tiny_models import IMAGE
from tests.support.tokenizers import CORPUS
from tokenmill import AsyncEngine
from tokenmill.models.family import all_families, find_family, find_gguf_layout

# The cache keeps keys and values as half floats.
TOLERANCE = 5e-3
# They share starts, and the longer ones pass the sliding windows of 21 and several pages.
TEXTS = [f"{CORPUS[0]} {CORPUS[1]}"[:end] + "zq" * (end // 12) for end in (150, 9, 150, 95, 40)]
PICTURES = [noise(0), noise(1, 20, 45), noise(0), noise(2, 28, 28), noise(0)]
REPLY = {"max_tokens": 24, "ignore_eos": True, "temperature": 1, "logit_bias": {IMAGE: -100}}


class Generating:
    def __init__(self, family, folder):
        self._family, self._oracle = family, family.oracle(folder)

    async def results(self, engine, indices):
        recorder = self._recorder = Recorder(engine)
        await asyncio.gather(*(self._ask(engine, index) for index in indices))
        return [recorder.logits(index) for index in indices]

    def _ask(self, engine, index):
        if self._family.kind == "ImageTextToText":
            return engine.chat.completions.create(
                messages=self._messages(index), seed=index, **REPLY
            )
        return engine.completions.create(prompt=TEXTS[index], seed=index, **REPLY)

    def _messages(self, index):
        return about("See", PICTURES[index], TEXTS[index][:30].replace(":", ""))

    def expected(self, engine, index):
        prompt, reply = engine.tokenizer.encode(TEXTS[index]), self._recorder.tokens(index)[:-1]
        if self._family.kind == "Seq2SeqLM":
            start = self._family.settings["decoder_start_token_id"]
            return self._oracle(prompt, decoder_input_ids=torch.tensor([[start, *reply]]))
        inputs = {}
        if self._family.kind == "ImageTextToText":
            prompt = engine.conv_template.encode(self._messages(index))
            inputs = self._family.image_processor(PICTURES[index], return_tensors="pt")
        return self._oracle(prompt + reply, **inputs)[len(prompt) - 1 :]


class Pooling:
    def __init__(self, family, folder):
        self._family, self._model = family, family.load(folder)

    async def results(self, engine, indices):
        texts = [TEXTS[index] for index in indices]
        if self._family.kind:
            return [
                np.array([row.probs])
                for row in (await engine.classify(texts, raw_scores=True)).data
            ]
        return [
            np.array([row.embedding]) for row in (await engine.embeddings.create(input=texts)).data
        ]

    def expected(self, engine, index):
        output = self._model(torch.tensor([engine.tokenizer.encode(TEXTS[index])]))
        if self._family.kind:
            return output.logits
        if "bert" in self._family.model_type or self._family.model_type == "mpnet":
            return output.last_hidden_state.mean(1)
        if self._family.model_type == "gemma3_text":
            return torch.nn.functional.normalize(output.last_hidden_state.mean(1))
        return torch.nn.functional.normalize(output.last_hidden_state[:, -1])


# tests/speech does the same for Whisper.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "whisper"])
def test_family(name, family_folder):
    family, folder = FAMILIES[name], family_folder(name)
    task = (Pooling if family.is_pooled else Generating)(family, folder)
    everyone = range(len(TEXTS))

    for device in ("reference", "cpu"):
        alone = []
        with (
            quiet_engine(folder, AsyncEngine, device, prefill_chunk_size=19) as engine,
            torch.no_grad(),
        ):
            for index in everyone if device == "cpu" else [0]:
                engine.reset()
                alone += asyncio.run(task.results(engine, [index]))
                if index < 2:
                    assert (
                        relative_error(alone[index], task.expected(engine, index).numpy())
                        < TOLERANCE
                    ), device

    # The second round meets the prefix cache, and the small pool makes sequences wait or pause.
    limits = {"prefill_chunk_size": 33, "max_total_sequence_length": 256}
    with quiet_engine(folder, AsyncEngine, threads=1, **limits) as engine:
        for _ in range(2):
            together = asyncio.run(task.results(engine, everyone))
            assert [rows.tobytes() for rows in together] == [rows.tobytes() for rows in alone]


def test_no_family_is_left_out():
    tested = [find_family(entry.model_type) for entry in FAMILIES.values()]
    assert {family.model for family in tested} == {family.model for family in all_families()}
    from_gguf = {entry.model_type for entry in FAMILIES.values() if entry.gguf is not None}
    assert not [own for own in all_families() if own.gguf and from_gguf.isdisjoint(own.model_types)]


def test_a_search_imports_only_the_file_that_it_needs():
    def files_imported(find, *arguments):
        with mock.patch.object(importlib, "import_module", wraps=importlib.import_module) as spy:
            assert find(*arguments) is not None
        return sum(".families." in call.args[0] for call in spy.call_args_list)

    for model_type in [name for family in all_families() for name in family.model_types]:
        assert files_imported(find_family, model_type) == 1, model_type
    for architecture in ("llama", "qwen3moe", "gptneox", "phi2"):
        assert files_imported(find_gguf_layout, architecture, "a file") == 1, architecture
