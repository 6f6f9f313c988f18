"""Files without the window that their model was published with."""

import pytest

from tests.support.commands import tokenmill
from tests.support.gguf_files import rewrite
from tokenmill.contracts.layouts import GgufHeader
from tokenmill.loading.checkpoints import open_model
from tokenmill.models.family import find_gguf_layout

MISTRAL = {"general.name": "mistralai_mistral-7b-instruct-v0.1"}
SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
SHAPE |= {"num_key_value_heads": 8, "model_type": "llama", "rope_scaling": None}


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        (MISTRAL, "window"),
        ({"general.name": "Mistral 7B Instruct v0.2"}, "full"),
        (MISTRAL | {"llama.rope.freq_base": 1e6}, "full"),
        (MISTRAL | {"llama.attention.sliding_window": 0}, "full"),
    ],
)
def test_a_file_that_names_the_first_mistral(tiny, tmp_path, changes, kind):
    tokenmill("convert", tiny, "-q", "f16", "-o", tmp_path / "own.gguf")
    foreign = {"tokenmill.format_version": None, "llama.context_length": 32768}
    path = rewrite(tmp_path / "own.gguf", tmp_path / "foreign.gguf", foreign | changes)
    assert [group.kind for group in open_model(str(path)).plan.state] == [kind]


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"rope_theta": 1e4}, 4096),
        ({"rope_theta": 5e5}, None),
        ({"rope_theta": 1e4, "num_experts": 8}, None),
        ({"rope_theta": 1e4, "intermediate_size": 11008}, None),
        ({"rope_theta": 1e5, "model_type": "starcoder2"}, 4096),
    ],
    ids=["Zephyr", "Llama 3", "experts", "Llama 2", "StarCoder2"],
)
def test_a_shape_shows_the_model(changes, window):
    config, header = SHAPE | changes, GgufHeader({"context_length": 16384}, {}, list)
    layout = find_gguf_layout(config["model_type"], "a file")
    assert layout.config(header, config).get("sliding_window") == window
