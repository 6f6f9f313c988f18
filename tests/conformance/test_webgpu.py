"""Every family on WebGPU, and its equal bits however a batch is made up and cut."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.conformance.cases import chunks
from tests.conformance.test_models import describe, tolerance, translate
from tests.conformance.test_operations import CASES, name_of, results_of
from tests.conformance.test_replay import DECODERS, steps_of
from tests.support.checkpoints import quiet_engine
from tests.support.devices import OTHER_DEVICES, is_webgpu, let_engines_open, open_device
from tests.support.executors import ArrayModel, pooled_outputs, relative_error
from tests.support.families import FAMILIES
from tokenmill.backends.batch_slices import rows_of
from tokenmill.backends.wgpu import builder
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.arrays import indices
from tokenmill.ir.tracer import Tracer
from tokenmill.loading.checkpoints import open_model

pytestmark = pytest.mark.parametrize("other", list(filter(is_webgpu, OTHER_DEVICES)))

TEXTS = ["a b c d e f g h i j k l", "c", "d e f"]
ASKS = {
    "": lambda engine: pooled_outputs(engine, TEXTS),
    "SequenceClassification": lambda engine: pooled_outputs(engine, TEXTS),
    "Seq2SeqLM": translate,
    "ImageTextToText": describe,
}


def mostly_slow(names, *quick):
    """Software Vulkan takes long to compile a family's shaders."""
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", mostly_slow(DECODERS, "qwen3_next"))
def test_a_decoder_gives_the_cpus_logits_and_the_same_bits_row_by_row(family_folder, other, name):
    model = open_model(str(family_folder(name)))
    capacity = Capacity(rows=40, out_rows=4, pages=(12,) * len(model.plan.state), input_rows=16)
    batches = list(steps_of(model.plan))
    single_rows = [rows_of(own, n, n + 1) for own in batches for n in range(len(own.tokens))]

    def logits(device, steps):
        executor = open_device(device).load(model.plan, model.weights, capacity)
        return np.vstack([executor.forward(batch).copy() for batch in steps])

    together = logits(other, batches)
    assert relative_error(together, logits("cpu", batches)) < tolerance(other)
    np.testing.assert_array_equal(logits(other, single_rows), together)


WITH_ENCODERS = [name for name, family in FAMILIES.items() if family.kind in ASKS]


@pytest.mark.parametrize("name", mostly_slow(WITH_ENCODERS, "bert"))
def test_an_encoder_gives_the_cpus_results_and_the_same_bits_in_slices(
    family_folder, monkeypatch, other, name
):
    def results(device):
        with quiet_engine(family_folder(name), device=device) as engine:
            return np.array(ASKS[FAMILIES[name].kind](engine))

    let_engines_open(monkeypatch)
    whole = results(other)
    assert relative_error(whole, results("cpu")) < tolerance(other)
    monkeypatch.setattr(builder, "_MOST_SLICE_ROWS", 5)
    np.testing.assert_array_equal(results(other), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if not {"format", "cache", "ranks"} & case.parameters.keys()],
    ids=name_of,
)
def test_an_operation_gives_the_same_bits_in_slices(monkeypatch, other, case):
    model, trial = case.build(is_emulated=True)
    whole = results_of(model.load(trial.result, other), trial)
    monkeypatch.setattr(builder, "_MOST_SLICE_ROWS", 3)
    np.testing.assert_array_equal(results_of(model.load(trial.result, other), trial), whole)


def test_output_rows_in_any_order_cross_slices(monkeypatch, other):
    """Qwen2.5-VL's tower has such rows."""
    monkeypatch.setattr(builder, "_MOST_SLICE_ROWS", 3)
    model, rows = ArrayModel(Tracer()), np.arange(24.0).reshape(12, 2)
    executor = model.load(model.tracer.output_rows(model.input(rows), span=2), other)
    (batch,) = chunks(12, out_rows=indices([8, 2, 10, 2, 0]))
    expected = np.hstack([rows[batch.out_rows], rows[batch.out_rows + 1]])
    np.testing.assert_array_equal(executor.forward(batch), expected)


LOWER = """
import json, sys
from tokenmill.backends.wgpu.lowering import lower
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.arrays import indices
from tokenmill.ir.tracer import Tracer
from tokenmill.loading.checkpoints import open_model

model = open_model(sys.argv[1], "q4")
lowered = lower(model.plan, model.weights, Capacity(8, 8, (4,) * len(model.plan.state)))
assert "wgpu" not in sys.modules
print(json.dumps([lowered.as_json(), sum(map(len, lowered.contents()))]))
"""


@pytest.mark.slow
def test_a_lowered_model_is_plain_data_and_needs_no_wgpu(family_folder, other):
    command = [sys.executable, "-c", LOWER, str(family_folder("granitemoe"))]
    lowered, size = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert size == sum(buffer["size"] for buffer in lowered["buffers"] if buffer["has_content"])
