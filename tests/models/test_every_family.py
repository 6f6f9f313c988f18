"""Every family agrees with its oracle on both back ends, and is exact under batching."""

import asyncio

import numpy as np
import pytest
import torch

from tests.support.checkpoints import quiet_engine
from tests.support.executors import relative_error
from tests.support.families import FAMILIES, IMAGE
from tests.support.images import about, noise
from tests.support.recorder import Recorder
from tests.support.tokenizers import CORPUS
from tokenmill import AsyncEngine
from tokenmill.models import registry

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
        if "bert" in self._family.model_type:
            return output.last_hidden_state.mean(1)
        return torch.nn.functional.normalize(output.last_hidden_state[:, -1])


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, family_folder):
    family, folder = FAMILIES[name], family_folder(name)
    task = (Pooling if family.kind in ("", "SequenceClassification") else Generating)(
        family, folder
    )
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
    planners = {registry.FAMILIES[family.model_type] for family in FAMILIES.values()}
    assert planners == set(registry.FAMILIES.values())
