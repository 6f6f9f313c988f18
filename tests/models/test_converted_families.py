"""Every family can be converted, and its file keeps the tensors that earlier files have."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import tokenmill
from tests.support.executors import load_executor, logits_in_chunks
from tests.support.families import FAMILIES
from tests.support.tokenizers import CORPUS
from tokenmill.ir.weights import unstacked
from tokenmill.loaders.gguf.header import read_header
from tokenmill.loading.checkpoints import open_model
from tokenmill.quant.formats import FLOATS
from tokenmill.workbench.conversion import convert

DIGESTS = json.loads((Path(__file__).parent / "converted_tensors.json").read_text())


@pytest.mark.parametrize("name", FAMILIES)
def test_our_own_layout_gives_the_sources_plan_and_weights(family_folder, tmp_path, name):
    source, path = open_model(str(family_folder(name))), tmp_path / "model.gguf"
    convert(source, None, FLOATS["f32"], path)
    converted = open_model(str(path))
    assert converted.plan == source.plan
    for weight in unstacked(source.plan.weights):
        segments = (model.weights.segments(weight, FLOATS["f32"]) for model in (converted, source))
        for own, original in zip(*segments, strict=True):
            assert np.array_equal(own.read(0, own.rows).codes, original.read(0, own.rows).codes)

    # Users' files hold a plan's names and shapes, so a change to those needs a migration.
    tensors = sorted((array.name, array.shape) for array in read_header(path)[1])
    assert DIGESTS.get(name) == hashlib.sha256(repr(tensors).encode()).hexdigest()[:12]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, own in FAMILIES.items() if own.kind == "CausalLM"])
def test_a_calibrated_file_runs_as_its_source(family_folder, tmp_path, name):
    folder, path, text = family_folder(name), tmp_path / "model.gguf", tmp_path / "text"
    text.write_text(" ".join(CORPUS), "utf-8")
    tokenmill("convert", folder, "-q", "q8", "--calibration", text, "-o", path)
    converted, source = (logits_in_chunks(load_executor(own), range(40)) for own in (path, folder))
    assert np.median(abs(converted - source)) < 0.05 * np.median(abs(source))
