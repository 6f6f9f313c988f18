"""Qwen4's table of n-grams in each of its stored forms, and its hashes at the real size."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from benchmarks import llama_cpp
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.executors import (
    ArrayModel,
    load_executor,
    logits_in_chunks,
    one_sequence,
    relative_error,
    roomy,
)
from tests.support.families import FAMILIES
from tests.support.peers import run
from tokenmill import ModelLoadError
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.packing import pack
from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.ir.ops.ngram_embed import NGramEmbed
from tokenmill.ir.tracer import Tracer
from tokenmill.ir.weights import WeightSpec
from tokenmill.models.config import Config
from tokenmill.models.ngram_hashes import read_ngram_hashes
from tokenmill.native import _native
from tokenmill.quant.quantize import quantize
from tokenmill.quant.recipes import RECIPES

# 40 is the separator.
TOKENS = [40, *range(5, 65), 40, 40, 7, 8, 9]
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


@pytest.fixture
def folder(family_folder, tmp_path):
    return shutil.copytree(family_folder("qwen4_exp"), tmp_path / "model")


def logits(path):
    return logits_in_chunks(load_executor(path), TOKENS, [1, 2, 37])


def expected_logits(folder):
    return FAMILIES["qwen4_exp"].oracle(folder)(TOKENS).detach().numpy()


def test_a_table_in_one_tensor(folder):
    def join(tensors):
        shards = sorted(name for name in tensors if ".shard_" in name)
        tensors[f"{TABLE}.weight"] = torch.cat([tensors.pop(name) for name in shards])

    expected = expected_logits(folder)
    edit_tensors(folder, join)
    assert relative_error(logits(folder), expected) < 5e-3


def test_the_text_part_of_an_fp8_checkpoint_whose_shards_share_a_scale(folder):
    def round_table(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn).float() / 64

    def publish(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{TABLE}.weight_scale"] = torch.tensor([1 / 64])
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)
        for name in ("model.visual.pos_embed.weight", "mtp.fc_hidden.weight"):
            tensors[name] = torch.ones(2, 2)

    edit_tensors(folder, round_table)
    expected = expected_logits(folder)
    edit_tensors(folder, publish)
    config = {
        "model_type": "qwen4_exp",
        "text_config": json.loads((folder / "config.json").read_text()),
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert relative_error(logits(folder), expected) < 5e-3


def test_stored_hash_constants_must_be_those_of_the_config(folder):
    edit_json(folder / "config.json", seed=6)
    with pytest.raises(ModelLoadError, match=r"layer_multipliers is not \[\d+"):
        load_executor(folder)


@pytest.mark.parametrize("number", [0, 1])
def test_the_hashes_at_the_real_size(number):
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

    config = transformers.AutoConfig.for_model("qwen4_exp_text", eos_token_id=1)
    embedding = Qwen4ExpTextNGramEmbedding(config, 0, 0, number)  # Rows of no columns take no room.
    hashes = read_ngram_hashes(Config(config.to_dict()), number)
    assert list(hashes.multipliers) == embedding.layer_multipliers.tolist()
    assert list(hashes.starts) == embedding.ngram_heads_offsets.tolist()
    assert list(hashes.sizes) == embedding.ngram_heads_vocab_sizes.tolist()
    assert hashes.table_rows == embedding.ngram_embedding.num_embeddings


def test_the_last_rows_of_a_table_of_the_real_size(tmp_path):
    """A GGUF file holds it in one piece. Here it is a sparse file with only its end filled."""
    rows, model = 320_001_536, ArrayModel(Tracer())
    last = quantize(
        np.random.default_rng(0).normal(size=(32, 32)).astype("f4"), RECIPES["q4"].layers
    )
    table = model.in_parts((last, None))
    model.parts(table)[0] = replace(model.parts(table)[0], rows=rows)
    model.tracer.weights[table] = WeightSpec({table: rows}, 32)
    plan = model.plan(model.tracer.emit(NGramEmbed((table,), (1, 0), (rows - 32,), (32,), 99)))

    layout, packed = WeightLayout(plan.weights, model), pack(last)
    block = np.memmap(tmp_path / "weights", np.uint8, "w+", shape=layout.size)
    block[-len(packed) :] = packed
    weights = SimpleNamespace(layouts=[layout], blocks=[block], watcher=None, pager=None)
    executor = CpuExecutor(_native.Device("portable", 1), plan, weights, roomy(plan))
    np.testing.assert_allclose(executor.forward(one_sequence(range(32))), last.dequantize(), 1e-6)


@pytest.mark.slow
def test_a_gguf_file_without_a_size_of_block_has_dense_attention(folder, caplog):
    """The converter writes none for a config that calls its layers indexed_attention."""
    FAMILIES["qwen4_exp"].prepare_for_gguf(folder)
    kinds = ["linear_attention", "linear_attention", "indexed_attention"]
    edit_json(folder / "config.json", layer_types=kinds)
    run(sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), folder)
    actual = logits(folder / "model.gguf")[:, :400]
    assert "attention is dense" in caplog.text
    edit_json(folder / "config.json", indexer_budget=255)
    assert relative_error(actual, expected_logits(folder)[:, :400]) < 5e-3
