import json

import pytest

from tests.support.commands import tokenmill
from tokenmill import ConfigError
from tokenmill.loading.checkpoints import open_model
from tokenmill.workbench.profiling import step_bytes


def test_every_token_and_second_is_accounted_for(tiny):
    flags = ["--concurrency", 3, "--input-tokens", 50, "--output-tokens", 7, "--json"]
    result = json.loads(tokenmill("bench", tiny, "-q", "q8", *flags))
    assert (result["prefill"]["tokens"], result["decode"]["tokens"], result["formats"]) == (
        150,
        21,
        "q8",
    )
    seconds = result["decode"]["seconds"]
    assert all(seconds[name] > 0 for name in ("Linear", "Attention", "Sampling", "Python"))
    assert sum(seconds.values()) == pytest.approx(21 / result["decode"]["tokens_per_s"])


def test_the_table_has_the_share_of_the_limit(tiny):
    assert "% of the limit" in tokenmill("bench", tiny)


def test_a_step_reads_the_chosen_experts_and_the_window(family_folder):
    model = open_model(str(family_folder("mixtral")))
    expert = 4 * (160 * 96 + 96 * 96)  # Padded to blocks of 32.
    layer = 4 * (192 * 96 + 96 * 96 + 32 * 96) + 2 * expert
    assert step_bytes(model, 0) == 2 * layer + 4 * 448 * 96
    sliding = open_model(str(family_folder("mistral")))
    assert step_bytes(sliding, 10) < step_bytes(sliding, 21) == step_bytes(sliding, 200)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/name", "--rate", 3], "--rate does not go with a model"),
        (["http://127.0.0.1:1", "--threads", 3], "--threads does not go with a server"),
    ],
)
def test_flags_of_the_other_use_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        tokenmill("bench", *arguments)
