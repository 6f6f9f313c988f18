"""What becomes of the keys of config.json that a family did not read while it planned.

RoPE's sections hold nothing but arithmetic, so an unknown key there is refused. Elsewhere
trainers leave keys of every kind. One that adds or resizes tensors shows when the tensors are
matched to the plan. Any other leaves no trace in the weights, and is judged by its name.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import REQUIRED_KEYS
from tokenmill.models.config import Config

logger = logging.getLogger(__name__)

_ROPE_SECTIONS = {"rope_scaling", "rope_parameters"}


def _words(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({alternatives})(_|$)")


# These name a factor, a bound or a mask, which no config carries by accident.
_ARITHMETIC = _words(
    "softcap(ping)?|capping|multipliers?|scale|scaling|clip|clamp|limit|alibi|bidirectional|causal"
)
# These are often another family's spelling of a key that was read, left behind by a conversion.
_DOUBTFUL = _words(
    "rope|rotary|window|sliding|eps|epsilon|act|activation|residual|scalar|topk|scoring|layer_types"
)
# These belong to training, to decoding, to another program, or to pictures and sound.
_ELSEWHERE = _words(
    r"\w*drop\w*|loss|init\w*|grad\w*|jitter|noise|aux|lora|summary|guidance|fp32|fused|flash"
    "|mm|vision|image|video|audio|mtp|sbert"
)
_FACTOR = _words("multipliers?|scale|scaling|factor")


def check_unread_keys(config: Config) -> None:
    """Raises for the first unread key that changes the arithmetic, and warns of doubtful ones."""
    required = config.values.get(REQUIRED_KEYS, {})
    doubtful = []
    for path, key, value in config.unread():
        if not path and key in required:
            raise config.error(f"{required[key]} is not supported in this architecture")
        name = ".".join((*path, key))
        if _ROPE_SECTIONS.intersection(path):
            if value is False or not (_is_off(key, value) or _is_layer_type(value)):
                raise config.error(f"{name} {_brief(value)} is not supported")
        elif _is_off(key, value) or key.startswith("_") or _ELSEWHERE.search(key):
            continue
        elif _ARITHMETIC.search(key) and not (value is True and _FACTOR.search(key)):
            raise config.error(
                f"{name} {_brief(value)} is not supported for this model_type. "
                "If the model was trained without it, remove the key"
            )
        elif _ARITHMETIC.search(key) or _DOUBTFUL.search(key):
            doubtful.append(name)
    if doubtful:
        logger.warning("%s: this model_type does not use %s.", config.where, ", ".join(doubtful))


def _is_off(key: str, value: Any) -> bool:
    if key.endswith("causal"):
        return value is True
    if key == "max_window_layers":  # It counts only with use_sliding_window, which is judged too.
        return True
    if key == "layer_types" and isinstance(value, list):
        return all(kind == "full_attention" for kind in value)
    is_neutral_factor = value == 1 and value is not True and bool(_FACTOR.search(key))
    return not value or is_neutral_factor


def _is_layer_type(value: Any) -> bool:
    """RoPE's settings for a kind of layer that the model lacks."""
    return isinstance(value, Mapping) and ("rope_type" in value or "rope_theta" in value)


def _brief(value: Any) -> str:
    return repr(value)[:80]
