"""How long a step may take before whatever runs it counts as hung."""

import math

from tokenmill.contracts.errors import ConfigError
from tokenmill.system import variables

_USUAL_SECONDS = 120


def stall_seconds() -> float:
    text = variables.STALL_SECONDS.read() or str(_USUAL_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise ConfigError(f"TOKENMILL_STALL_SECONDS must be above 0 and up to 1e6, not {text!r}.")
    return seconds
