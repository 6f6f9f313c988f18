"""Embedding, reranking and classifying."""

import base64
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling
from tokenizers import Tokenizer

from tests.support.checkpoints import HELLO, edit_json, edit_tensors, quiet_engine
from tests.support.faults import core_of, wait_until
from tokenmill import BadRequestError, ContextLengthError, GenerationError, ModelLoadError
from tokenmill.frontend.encoder_inputs import truncated
from tokenmill.loaders.sources.locate import locate

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Hello there", "The quick brown fox jumps over the lazy dog."]


@pytest.fixture(scope="module")
def embedder():
    with quiet_engine(MINILM) as engine:
        yield engine


def vectors(engine, input, **options):
    return np.array(
        [row.embedding for row in engine.embeddings.create(input=input, **options).data]
    )


@pytest.mark.parametrize(
    ("mode", "includes_prompt"), [("cls", True), ("lasttoken", True), ("mean", False)]
)
@pytest.mark.slow
def test_modules_saved_by_sentence_transformers(tmp_path, mode, includes_prompt):
    torch.manual_seed(0)
    modules = [
        SentenceTransformer(MINILM)[0],
        Pooling(384, mode, include_prompt=includes_prompt),
        Dense(384, 20),
    ]
    model = SentenceTransformer(
        modules=modules + [Normalize()] * includes_prompt,
        prompts={"query": "Find: ", "text": "Text: "},
        default_prompt_name="text",
    )
    model.save(str(tmp_path))
    with quiet_engine(tmp_path) as engine:
        assert engine.max_input_sequence_length == 256
        for name in (None, "query"):
            np.testing.assert_allclose(
                vectors(engine, TEXTS, prompt_name=name),
                model.encode(TEXTS, prompt_name=name),
                atol=2e-3,
            )


def test_a_pooling_that_we_lack_is_refused(tmp_path):
    folder = shutil.copytree(locate(MINILM), tmp_path / "model")
    edit_json(folder / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    with pytest.raises(ModelLoadError, match=r"'mean_tokens\+max_tokens' is not supported"):
        quiet_engine(folder)


def test_base64_dimensions_and_usage(embedder):
    whole = vectors(embedder, TEXTS)
    reply = embedder.embeddings.create(input=TEXTS, encoding_format="base64")
    assert [
        np.frombuffer(base64.b64decode(row.embedding), "<f4").tolist() for row in reply.data
    ] == whole.tolist()
    assert reply.usage.prompt_tokens == sum(len(embedder.tokenizer.encode(text)) for text in TEXTS)
    cut = whole[:, :10] / np.linalg.norm(whole[:, :10], axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(embedder, TEXTS, dimensions=10), cut, atol=1e-6)


def test_token_ids_count_only_with_the_models_special_tokens(embedder):
    tokens = embedder.tokenizer.encode(TEXTS[0])
    assert vectors(embedder, tokens).tolist() == vectors(embedder, TEXTS[0]).tolist()
    with pytest.raises(BadRequestError, match="another vocabulary.*Send text"):
        vectors(embedder, [tokens[1:-1]])


def test_a_long_input_is_an_error_unless_truncation_is_asked_for(embedder):
    with pytest.raises(ContextLengthError, match=r"256 tokens, but input\[1\] has 302.*truncate"):
        vectors(embedder, ["a", "a " * 300])
    assert (
        vectors(embedder, "a " * 300, truncate=True).tolist()
        == vectors(embedder, "a " * 254).tolist()
    )


@pytest.mark.parametrize("room", [7, 8])
def test_pairs_are_truncated_as_the_library_does(room):
    library = Tokenizer.from_file(str(locate(MINILM) / "tokenizer.json"))
    library.no_padding()
    library.enable_truncation(room)
    for first in range(1, 11):
        for second in range(max(1, room + 1 - first), 11):
            types = library.encode("a " * first, "b " * second, add_special_tokens=False).type_ids
            assert list(map(len, truncated([[0] * first, [1] * second], room))) == [
                types.count(0),
                types.count(1),
            ]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [[]]}, "input"),
        ({"input": [101, 10**6, 102]}, "input[0]"),
        ({"input": [101, -5, 102]}, "input[0]"),
        ({"input": ["a", 1]}, "input"),
        ({"input": "a", "dimensions": 385}, "dimensions"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "prompt_name": "query"}, "prompt_name"),
        ({"input": "a", "temperature": 1}, "temperature"),
    ],
)
def test_bad_requests(embedder, options, param):
    with pytest.raises(BadRequestError) as caught:
        embedder.embeddings.create(**options)
    assert caught.value.param.startswith(param)


def test_a_model_says_what_it_is_for(embedder, engine, family_folder):
    with pytest.raises(BadRequestError, match="gives embeddings"):
        embedder.chat.completions.create(messages=HELLO)
    with pytest.raises(BadRequestError, match="gives embeddings"):
        embedder.rerank("a", ["b"])
    with pytest.raises(BadRequestError, match="generates text"):
        vectors(engine, "a")
    with (
        quiet_engine(family_folder("bert classes")) as classifier,
        pytest.raises(BadRequestError, match="3 classes"),
    ):
        classifier.rerank("a", ["b"])


@pytest.mark.parametrize("name", ["bert classes", "xlm-roberta classes"])
def test_pairs_are_classified(family_folder, name):
    with quiet_engine(family_folder(name)) as engine:
        one, pair = engine.classify([TEXTS[0], TEXTS]).data
        with pytest.raises(BadRequestError, match=r"input\[0\]\[1\]: Field required"):
            engine.classify([["a"]])
    assert sum(pair.probs) == pytest.approx(1)
    assert pair.label == f"LABEL_{np.argmax(pair.probs)}"
    assert one.probs != pair.probs


def test_a_large_request_holds_up_no_other_and_a_reset_ends_it(embedder):
    with ThreadPoolExecutor() as pool:
        large = pool.submit(vectors, embedder, ["word " * 200] * 3000)
        wait_until(lambda: core_of(embedder).has_work)
        assert vectors(embedder, "a").shape == (1, 384)
        assert not large.done()
        embedder.reset()
        with pytest.raises(GenerationError, match="aborted"):
            large.result()
    assert not core_of(embedder).has_work


def test_a_nan_fails_only_its_request(family_folder, tmp_path):
    folder = shutil.copytree(family_folder("bert"), tmp_path / "model")
    edit_tensors(
        folder, lambda tensors: tensors["embeddings.word_embeddings.weight"][0].fill_(torch.nan)
    )
    with quiet_engine(folder) as engine:
        with pytest.raises(GenerationError, match="NaN"):
            vectors(engine, "<unk>")
        assert np.isfinite(vectors(engine, "a")).all()


def test_settings_that_contradict_the_tokenizer_and_a_stored_width(tmp_path):
    folder = shutil.copytree(locate(MINILM), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", do_lower_case=False)
    edit_json(folder / "config_sentence_transformers.json", truncate_dim=64)
    with quiet_engine(folder) as engine:
        np.testing.assert_allclose(
            vectors(engine, TEXTS), SentenceTransformer(str(folder)).encode(TEXTS), atol=1e-3
        )


def test_a_decoder_is_classified_before_its_padding(family_folder):
    with quiet_engine(family_folder("qwen2 classes")) as engine:
        engine._slot.get().tokenizer.backend.post_processor = None
        plain, padded = engine.classify(["Hello", "Hello<unk><unk>"]).data
    assert plain.probs == padded.probs


def test_a_recurrent_model_cannot_pool(family_folder, tmp_path):
    folder = shutil.copytree(family_folder("qwen3_next"), tmp_path / "model")
    edit_json(folder / "config.json", architectures=["Qwen3NextForSequenceClassification"])
    with pytest.raises(ModelLoadError, match="cannot embed or classify"):
        quiet_engine(folder)
