"""What llama.cpp's converter makes of embedding models and rerankers runs as its source does."""

import logging
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks import llama_cpp
from tests.support.checkpoints import edit_json, quiet_engine
from tests.support.executors import pooled_outputs, relative_error
from tests.support.families import FAMILIES
from tests.support.gguf_files import rewrite
from tests.support.peers import run
from tests.support.sentence_modules import save_sentence_model
from tests.support.tiny_models import GROUPED, TEXT, Known
from tests.support.tokenizers import CORPUS, byte_level
from tokenmill import ContextLengthError, ModelLoadError
from tokenmill.loaders.gguf.header import read_header
from tokenmill.loaders.sources.locate import locate

NAMES = [name for name, own in FAMILIES.items() if own.gguf is not None and own.is_pooled]
# Each as a model of sentence-transformers: its family, its pooling and its dense layers' widths.
SENTENCE_MODELS = {
    "bge": ("bert", "cls", ()),
    "qwen3 embedder": ("qwen3 embedder", "lasttoken", ()),
    "embeddinggemma with dense layers": ("embeddinggemma", "mean", (96, 128, 96)),
}
TEXTS = [CORPUS[0], f"{CORPUS[1]} Ünï 你好"]
RERANKER = Known("qwen3", GROUPED | {"head_dim": 40, "tie_word_embeddings": True})


def convert(*folders):
    run(sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), *folders)


def file_of(folder):
    assert (folder / "model.gguf").exists(), (folder / "error.txt").read_text()
    return folder / "model.gguf"


def outputs(path):
    with quiet_engine(path) as engine:
        return pooled_outputs(engine, TEXTS)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def sources(family_folder, tmp_path_factory):
    """By name, a folder that holds model.gguf too, and what sentence-transformers gives for it."""

    def copy_of(name):
        return shutil.copytree(family_folder(name), tmp_path_factory.mktemp("gguf") / "model")

    folders, expected = {}, {}
    for name in {*NAMES, "bert classes"} - SENTENCE_MODELS.keys():
        folders[name] = copy_of(name)
        edit_json(folders[name] / "config.json", **FAMILIES[name].gguf or {})
    for name, (family, mode, widths) in SENTENCE_MODELS.items():
        folders[name] = tmp_path_factory.mktemp("gguf")
        model = save_sentence_model(copy_of(family), folders[name], mode, widths)
        expected[name] = model.encode(TEXTS)

    # The converter knows a reranker by its name, and looks for these two tokens.
    folders["reranker"] = RERANKER.make(tmp_path_factory.mktemp("qwen3-reranker"))
    tokenizer = byte_level()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folders["reranker"] / "tokenizer.json"))
    edit_json(folders["reranker"] / "config.json", max_position_embeddings=400)
    edit_json(
        folders["reranker"] / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast"
    )
    convert(*folders.values())
    return folders, expected


@pytest.mark.parametrize("name", sorted(set(NAMES) - SENTENCE_MODELS.keys()))
def test_results_equal_the_sources(sources, name):
    folder = sources[0][name]
    expected = outputs(folder) if FAMILIES[name].kind else unit(outputs(folder))
    assert relative_error(outputs(file_of(folder)), expected) < 2e-3


@pytest.mark.parametrize("name", SENTENCE_MODELS)
def test_pooling_and_dense_layers_equal_those_of_sentence_transformers(sources, name):
    folder, expected = sources[0][name], sources[1][name]
    assert relative_error(outputs(folder), expected) < 5e-3
    assert relative_error(outputs(file_of(folder)), expected) < 5e-3


def test_embeddinggemma_without_its_dense_layers_gets_a_warning(sources, caplog):
    with caplog.at_level(logging.WARNING):
        outputs(file_of(sources[0]["embeddinggemma"]))
    assert "lacks EmbeddingGemma's dense layers" in caplog.text


def test_ollamas_embeddinggemma_is_not_taken_for_gemma3(sources, tmp_path):
    path = file_of(sources[0]["embeddinggemma with dense layers"])
    changes = {"general.architecture": "gemma3"}
    for key, value in read_header(path)[0].values.items():
        if key.startswith("gemma-embedding."):
            changes |= {key: None, key.replace("gemma-embedding", "gemma3"): value}

    def rename(tensors):
        theirs = {"dense_2": "dense.0", "dense_3": "dense.1", "output_norm": "norm"}
        for usual, own in theirs.items():
            tensors[f"{own}.weight"] = tensors.pop(f"{usual}.weight")

    respelled = rewrite(path, tmp_path / "ollama.gguf", changes, rename)
    np.testing.assert_array_equal(outputs(respelled), outputs(path))


def test_a_file_may_say_not_to_normalize(sources, tmp_path):
    folder, change = sources[0]["bert"], {"bert.normalize_embeddings": False}
    raw = rewrite(file_of(folder), tmp_path / "raw.gguf", change)
    assert relative_error(outputs(raw), outputs(folder)) < 2e-3


def test_a_bert_classifier_whose_pooler_was_dropped_is_refused(sources):
    with pytest.raises(ModelLoadError, match="lacks a layer of its classifier"):
        outputs(file_of(sources[0]["bert classes"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bert.pooling_type": 9}, "pooling_type 9"),
        ({"bert.pooling_type": 4}, "lacks a layer of its classifier"),
        ({"bert.attention.causal": True}, "causal is set"),
    ],
)
def test_bad_pooling_is_named(sources, tmp_path, change, message):
    with pytest.raises(ModelLoadError, match=message):
        outputs(rewrite(file_of(sources[0]["bge"]), tmp_path / "bad.gguf", change))


def test_qwen3s_reranker_gives_the_probability_of_yes(sources):
    folder, query = sources[0]["reranker"], "Who {document}?"
    template = read_header(file_of(folder))[0].values["tokenizer.chat_template.rerank"]
    tokenizer, oracle = transformers.AutoTokenizer.from_pretrained(folder), RERANKER.oracle(folder)

    def expected(document):
        with torch.no_grad():
            logits = oracle(tokenizer.encode(template.format(query=query, document=document)))
        return logits[-1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()

    with quiet_engine(file_of(folder)) as engine:
        for row in engine.rerank(query, TEXTS).results:
            assert row.relevance_score == pytest.approx(expected(TEXTS[row.index]), abs=2e-3)
        with pytest.raises(ContextLengthError):
            engine.rerank(query, ["#" * 500])
        # Each # is a token, and the template's end must survive the cut.
        cut = engine.rerank(query, ["#" * 500], truncate=True)
        kept = 400 - len(tokenizer.encode(template.format(query=query, document="#"))) + 1
        assert cut.usage.prompt_tokens == 400
        assert cut.results[0].relevance_score == pytest.approx(expected("#" * kept), abs=2e-3)


def convert_with_its_tokenizer(folder, target, kind="f32"):
    run(sys.executable, llama_cpp.converter(), folder, "--outfile", target, "--outtype", kind)
    return target


@pytest.mark.slow
def test_minilm_with_real_weights(tmp_path):
    folder = locate("sentence-transformers/all-MiniLM-L6-v2")
    converted = convert_with_its_tokenizer(folder, tmp_path / "model.gguf", "q8_0")
    assert (outputs(converted) * outputs(folder)).sum(axis=1).min() > 0.999


@pytest.mark.slow
def test_a_reranker_with_xlm_robertas_tokenizer(tmp_path):
    sizes = {"vocab_size": 250002, "hidden_size": 16, "pad_token_id": 1, "type_vocab_size": 1}
    family = Known("xlm-roberta", TEXT | sizes | {"num_labels": 1}, "SequenceClassification")
    folder = tmp_path / "model"
    family.make(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model"):
        shutil.copyfile(hf_hub_download("FacebookAI/xlm-roberta-base", name), folder / name)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), family.load(folder)
    with quiet_engine(convert_with_its_tokenizer(folder, tmp_path / "model.gguf")) as engine:
        for row in engine.rerank("Wer?", TEXTS, raw_scores=True).results:
            expected = model(**tokenizer("Wer?", TEXTS[row.index], return_tensors="pt")).logits
            assert row.relevance_score == pytest.approx(expected.item(), abs=1e-4)
