"""A vector or a label for each token."""

import asyncio
import base64

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import edit_json, quiet_engine
from tests.support.executors import relative_error
from tests.support.families import FAMILIES
from tests.support.tiny_models import GROUPED, TEXT, Known, save_tokenizer
from tests.support.tokenizers import CORPUS
from tokenmill import AsyncEngine, BadRequestError, ContextLengthError, ModelLoadError
from tokenmill.frontend import pooling

TEXTS = [CORPUS[0], "Hi", CORPUS[1]]
NER = "dslim/bert-base-NER"
TAGGERS = {"bert": TEXT, "modernbert": FAMILIES["modernbert"].settings, "qwen3": GROUPED}


def expected(model, text):
    with torch.no_grad():
        return model(torch.tensor([[token.id for token in text.tokens]]))[0][0].numpy()


@pytest.mark.parametrize("name", ["bert", "qwen3 embedder"])
def test_vectors_are_the_last_hidden_states(family_folder, name):
    model = FAMILIES[name].load(family_folder(name))
    with quiet_engine(family_folder(name)) as engine:
        reply = engine.encode(TEXTS)
        assert reply.labels is None
        assert reply.usage.prompt_tokens == sum(len(text.data) for text in reply.data)
        for given, text in zip(TEXTS, reply.data, strict=True):
            assert [token.id for token in text.tokens] == engine.tokenizer.encode(given)
            assert "".join(given[t.start : t.end] for t in text.tokens if t.end) == given
            assert relative_error(np.array(text.data), expected(model, text)) < 5e-3
            (alone,) = engine.encode(given, encoding_format="base64").data
            assert base64.b64decode(alone.data) == np.array(text.data, "<f4").tobytes()


def test_a_batch_mixes_pooled_texts_with_others(family_folder):
    async def both(engine):
        return await asyncio.gather(engine.embeddings.create(input=TEXTS), engine.encode(TEXTS))

    with quiet_engine(family_folder("bert"), AsyncEngine) as engine:
        pooled, each = asyncio.run(both(engine))
    for vector, text in zip(pooled.data, each.data, strict=True):
        np.testing.assert_allclose(np.mean(text.data, axis=0), vector.embedding, atol=1e-5)


def test_a_huge_number_of_labels_is_refused(tmp_path):
    folder = Known("bert", TEXT, "TokenClassification").make(tmp_path)
    edit_json(folder / "config.json", id2label=None, num_labels=2**31 - 1)
    with pytest.raises(ModelLoadError, match="2,147,483,647 labels"):
        quiet_engine(folder)


@pytest.mark.parametrize("name", TAGGERS)
def test_token_classifiers(tmp_path, name):
    family = Known(name, TAGGERS[name] | {"num_labels": 5}, "TokenClassification")
    save_tokenizer(family.make(tmp_path), is_framed=True)
    with quiet_engine(tmp_path) as engine:
        (raw,), reply = engine.encode(TEXTS[0], raw_scores=True).data, engine.encode(TEXTS)
        with pytest.raises(BadRequestError, match="labels tokens"):
            engine.classify("Hi")
    logits = expected(family.load(tmp_path), raw)
    assert relative_error(np.array(raw.data), logits) < 5e-3
    np.testing.assert_allclose(reply.data[0].data, torch.tensor(logits).softmax(1), atol=5e-3)
    best = np.argmax(raw.data, axis=1)
    assert [token.label for token in reply.data[0].tokens] == [reply.labels[n] for n in best]


def test_limits(family_folder, engine, monkeypatch):
    with pytest.raises(BadRequestError, match="generates text"):
        engine.encode("Hi")
    with quiet_engine(family_folder("bert")) as encoder:
        with pytest.raises(ContextLengthError):
            encoder.encode("#" * 300)
        (cut,) = encoder.encode("#" * 300, truncate=True).data
        assert [token.end for token in cut.tokens] == [None, *range(1, 255), None]
        monkeypatch.setattr(pooling, "MAX_TOKEN_NUMBERS", 96 * 4)
        with pytest.raises(BadRequestError, match="the limit is 384"):
            encoder.encode("###")


@pytest.mark.slow
def test_real_weights_find_the_entities_that_transformers_finds():
    text = "My name is Wolfgang Müller, and I work for Siemens in São Paulo."
    found = transformers.pipeline("ner", NER, ignore_labels=[])(text)
    with quiet_engine(NER) as engine:
        (ours,) = engine.encode(text).data
    inner = [(token.label, token.start, token.end) for token in ours.tokens[1:-1]]
    assert inner == [(one["entity"], one["start"], one["end"]) for one in found]
    assert {"B-PER", "B-ORG", "B-LOC"} <= {label for label, _, _ in inner}
    error = abs(np.max(ours.data, axis=1)[1:-1] - [one["score"] for one in found]).max()
    assert error < 2e-3
