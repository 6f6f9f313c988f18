"""Encoders as they are published, and with all that the engine has."""

import json
import logging

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.checkpoints import edit_json, quiet_engine
from tests.support.executors import pooled_outputs, relative_error
from tests.support.families import FAMILIES
from tests.support.family_entries.encoders import NOMIC_AS_PUBLISHED
from tests.support.faults import core_of
from tests.support.sentence_modules import with_pad_token
from tests.support.tiny_models import GROUPED, Known
from tests.support.tokenizers import CORPUS
from tests.workbench.test_conversion import convert
from tokenmill import BadRequestError, ModelLoadError
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.engine.encoder import encoder_input_batch
from tokenmill.models.family import plan_model

TEXTS = [f"{CORPUS[0]} {CORPUS[1]}", "Hi", CORPUS[1]]
POOLED = [name for name, own in FAMILIES.items() if own.is_pooled]
PAIR_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}Answer:"
)


def outputs(folder, **options):
    with quiet_engine(folder, **options) as engine:
        return pooled_outputs(engine, TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", POOLED)
def test_torch_and_quantizing_agree_with_the_cpu(family_folder, name):
    expected = outputs(family_folder(name))
    assert relative_error(outputs(family_folder(name), device="torch-cpu"), expected) < 5e-3
    errors = outputs(family_folder(name), quantization="q8") - expected
    assert 0 < abs(errors).mean() < 0.05 * abs(expected).mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modernbert classes", "mpnet", "nomic_bert", "embeddinggemma"])
def test_two_ranks_agree_with_one(family_folder, name):
    sharded = outputs(family_folder(name), tensor_parallel_shards=2)
    assert relative_error(sharded, outputs(family_folder(name))) < 5e-3


@pytest.mark.slow
def test_mpnet_with_real_weights():
    name = "sentence-transformers/all-mpnet-base-v2"
    texts = ["A cat sat.", " ".join(CORPUS[:2] * 8)]  # The second passes the last bucket.
    with quiet_engine(name) as engine:
        assert len(engine.tokenizer.encode(texts[1])) > 130
        ours = pooled_outputs(engine, texts)
    error = abs(ours - SentenceTransformer(name).encode(texts)).max()
    assert error < 1e-3


def test_nomics_published_keys_give_the_same_plan(family_folder, caplog):
    saved = json.loads((family_folder("nomic_bert") / "config.json").read_text())
    published = NOMIC_AS_PUBLISHED | {key: saved[key] for key in ("model_type", "vocab_size")}
    with caplog.at_level(logging.WARNING):
        plan = plan_model(published | {"rotary_scaling_factor": 2})
    assert not caplog.text
    assert (repr(plan.programs), plan.context_window) == (repr(plan_model(saved).programs), 2048)
    with pytest.raises(ModelLoadError, match="moe_every_n_layers 2 is not supported"):
        plan_model(published | {"moe_every_n_layers": 2})


def test_modernberts_published_keys_give_the_same_plan(family_folder, caplog):
    saved = json.loads((family_folder("modernbert") / "config.json").read_text())
    published = saved | {"rope_parameters": None, "layer_types": None, "layer_norm_eps": 1e-5}
    published |= {"global_rope_theta": 5000, "local_rope_theta": 20}
    published |= {"global_attn_every_n_layers": 2, "position_embedding_type": "absolute"}
    with caplog.at_level(logging.WARNING):
        assert repr(plan_model(published).programs) == repr(plan_model(saved).programs)
    assert not caplog.text


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_decoder_that_sentence_transformers_saved_as_a_reranker(tmp_path, is_tied):
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    source = Known("qwen3", GROUPED | {"tie_word_embeddings": is_tied}).make(tmp_path / "source")
    edit_json(with_pad_token(source) / "tokenizer_config.json", chat_template=PAIR_TEMPLATE)
    modules = [Transformer(str(source), transformer_task="text-generation"), LogitScore(70, 9)]
    model = CrossEncoder(modules=modules, prompts={"query": "Judge."}, default_prompt_name="query")
    model.save(str(tmp_path / "model"), create_model_card=False)
    with quiet_engine(tmp_path / "model") as engine:
        scores = {row.index: row.relevance_score for row in engine.rerank("Who?", TEXTS).results}
        with pytest.raises(BadRequestError, match="Use rerank"):
            engine.classify("Hi")
    expected = [model.predict([("Who?", text)])[0] for text in TEXTS]
    np.testing.assert_allclose([scores[index] for index in range(3)], expected, atol=2e-3)
    with quiet_engine(convert(tmp_path / "model", tmp_path, "f32")) as engine:
        assert engine.rerank("Who?", TEXTS[:1]).results[0].relevance_score == scores[0]


@pytest.mark.slow
def test_ranks_stay_in_step_when_a_batch_is_given_up(family_folder):
    with quiet_engine(family_folder("bert"), tensor_parallel_shards=2) as engine:
        expected = pooled_outputs(engine, TEXTS)
        batch = encoder_input_batch([EncoderInput("encoder", [5, 6, 7], range(1))])
        run = core_of(engine)._encoder._executor.encode("encoder", batch, seconds=0)
        next(run)
        run.close()
        np.testing.assert_array_equal(pooled_outputs(engine, TEXTS), expected)
