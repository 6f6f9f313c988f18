"""Changes each field of each family's config class in transformers.

The plan must change, or the config be refused, unless transformers computes the same with it.
"""

import copy
import json

import pytest
import torch
import transformers
from transformers.initialization import no_init_weights

from tests.support.families import FAMILIES
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loading.checkpoints import open_model
from tokenmill.models.config import Overrides
from tokenmill.models.family import plan_model

pytestmark = pytest.mark.slow

NAMES = [
    name
    for name, family in FAMILIES.items()
    if family.model_type in transformers.CONFIG_MAPPING and hasattr(family, "load")
]
# transformers' shared code reads these of any config, though few classes declare them.
UNDECLARED = {"is_causal": False, "head_dim": 16, "partial_rotary_factor": 0.5}
# These describe the file, or choose what a call returns.
NO_SETTINGS = ("model_type", "architectures", "dtype", "transformers_version", "return_dict")
TOKENS = torch.arange(3, 43)[None]


def other_values(key, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 if value > 1 else value + 1]
    if isinstance(value, float):
        return [0.3 if value < 1e-3 else value / 3]
    if isinstance(value, str):
        return ["relu" if value != "relu" else "gelu"] if "act" in key else ["other"]
    if isinstance(value, list):
        return [value[::-1] if value != value[::-1] else value[:1] * (len(value) - 1)]
    return [True, 2, 0.5] if value is None else []


def changed_configs(config, path=()):
    """Each changed copy of a config, with the path of its one changed key."""
    for key, value in config.items():
        if key in NO_SETTINGS or key.startswith(("_", "output_", "id2", "label2", "audio_")):
            continue
        if isinstance(value, dict):
            for inner_path, inner in changed_configs(value, (*path, key)):
                yield inner_path, config | {key: inner}
        for other in other_values(key, value):
            yield (*path, f"{key}={other}"), config | {key: other}
    if not path:
        for key in UNDECLARED.keys() - config.keys():
            yield (f"{key}={UNDECLARED[key]}",), config | {key: UNDECLARED[key]}


def outputs(model):
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    if model.main_input_name == "input_features":
        frames = model.config.num_mel_bins, 2 * model.config.max_source_positions
        inputs["input_features"] = torch.arange(frames[0] * frames[1]).sin().view(1, *frames)
    else:
        inputs["input_ids"] = TOKENS
    with torch.no_grad():
        result = model.eval()(**inputs)
    return result.logits if "logits" in result else result.last_hidden_state


def rebuilt(model, config):
    own = type(model.config).from_dict(copy.deepcopy(config), attn_implementation="eager")
    with no_init_weights():
        other = type(model)(own)
    other.load_state_dict(model.state_dict())
    return other


def changes_transformers(model, expected, config):
    """A config that transformers refuses, or whose tensors differ, cannot be misread silently."""
    try:
        found = outputs(rebuilt(model, config))
    except Exception:
        return False
    return found.shape != expected.shape or not torch.allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_no_field_is_passed_over(family_folder, name):
    folder = family_folder(name)
    opened, model = open_model(str(folder)), FAMILIES[name].load(folder)
    overrides = Overrides(
        stored_tensors=opened.checkpoint.tensors.stored_names,
        image_settings=opened.checkpoint.image_settings,
        image_refusal=opened.plan.image_refusal,
    )
    config = json.loads(json.dumps(model.config.to_dict()))
    plan, expected = plan_model(config, overrides=overrides), outputs(model)
    torch.testing.assert_close(outputs(rebuilt(model, config)), expected)
    passed_over = []
    for path, changed in changed_configs(config):
        try:
            is_same = plan_model(changed, overrides=overrides) == plan
        except ModelLoadError:
            continue
        if is_same and changes_transformers(model, expected, changed):
            passed_over.append(".".join(path))
    assert not passed_over, ", ".join(passed_over)
