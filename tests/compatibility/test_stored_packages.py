"""Packages that a release has written. The samples are never changed, and their weights are random.

"operations" and "formats" hold only what the C library reads: a program with every operation, and
one with a matrix of each format. They keep the lowered program and the packed layouts as they are.
"web" has the part for WebGPU, which tests/packages/test_browser.py runs.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.c_library import Model
from tests.support.commands import tokenmill
from tests.support.executors import relative_error

SAMPLES = Path(__file__).parent / "samples"
PACKAGES = SAMPLES / "packages-v1"
EXPECTED = json.loads((PACKAGES / "expected.json").read_bytes())


def test_a_chat_model_gives_its_reply_with_its_own_defaults(isa):
    expected = json.loads((SAMPLES / "converted-v1.json").read_bytes())
    with Model(PACKAGES / "chat", instruction_set=isa.encode()) as model:
        tokens = model.generate(expected["prompt"], len(expected["logprobs"]))
        assert b"".join(map(model.text, tokens)).decode() == expected["reply"]


@pytest.mark.parametrize("name", ["operations", "formats", "embedding"])
def test_a_program_gives_its_result(name, isa):
    tokens = EXPECTED["tokens"]
    with Model(PACKAGES / name, instruction_set=isa.encode()) as model:
        result = model.embed([1, *tokens, 2]) if name == "embedding" else model.feed(tokens)
    assert relative_error(result[None], np.array([EXPECTED[name]])) < 0.02


def test_the_manifest_keeps_its_entries(tmp_path):
    """Apps read them, and so do the copies of the browser runtime that apps have bundled."""
    tokenmill("package", SAMPLES / "converted-v1.gguf", "-o", tmp_path)
    old, new = (
        json.loads((folder / "tokenmill-package.json").read_bytes())
        for folder in (PACKAGES / "chat", tmp_path)
    )
    assert old.pop("files").keys() == new["files"].keys()
    for key, value in old.items():
        assert value.items() <= new[key].items() if isinstance(value, dict) else value == new[key]
