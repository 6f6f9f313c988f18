"""The table in docs/families.md says what the code does."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.families import FAMILIES
from tokenmill.backends.torch import plain as torch
from tokenmill.backends.wgpu import lowering as webgpu
from tokenmill.loaders.mlc.layouts import LAYOUTS
from tokenmill.loading.checkpoints import open_model
from tokenmill.models.family import all_families

PAGE = Path(__file__).parents[2] / "docs" / "families.md"


class Row(NamedTuple):
    title: str
    model_types: set
    architectures: set
    mlc: str


def read_rows():
    for line in PAGE.read_text("utf-8").partition("\n## ")[0].splitlines():
        if line.startswith("| ") and not line.startswith("| Models"):
            title, model_types, architectures, mlc, _ = line[2:-2].split(" | ")
            names = (set(re.findall("`(.+?)`", cell)) for cell in (model_types, architectures))
            yield Row(title, *names, mlc)


ROWS = list(read_rows())


def test_it_names_every_model_type_and_gguf_architecture():
    families = list(all_families())
    model_types = {name for family in families for name in family.model_types}
    assert {name for row in ROWS for name in row.model_types} == model_types
    known = set()
    for family in (family for family in families if family.gguf):
        own = {family.gguf.architecture, *family.gguf.other_names}
        rows = (row for row in ROWS if row.model_types & set(family.model_types))
        assert any(family.gguf.architecture in row.architectures for row in rows), own
        known |= own
    assert {name for row in ROWS for name in row.architectures} == known


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.title)
def test_a_row_has_its_containers_and_devices(family_folder, row):
    names = [name for name, own in FAMILIES.items() if own.model_type in row.model_types]
    plans = {name: open_model(str(family_folder(name))).plan for name in names}
    assert not any(map(torch.OPERATIONS.refusal, plans.values()))
    assert not any(map(webgpu.refusal, plans.values()))

    # EmbeddingGemma shares its model_type with Gemma 3, and is a row of its own.
    is_second_use = row.title == "EmbeddingGemma"
    assert (row.mlc == "yes") == bool(row.model_types & LAYOUTS.keys() and not is_second_use)
    has_gguf_test = any(FAMILIES[name].gguf is not None for name in plans)
    assert has_gguf_test or not row.architectures
