"""How long a step may take before whatever runs it counts as hung."""

import math
import os

from tokenmill.contracts.errors import ConfigError

_USUAL_SECONDS = 120


def stall_seconds() -> float:
    text = os.environ.get("TOKENMILL_STALL_SECONDS") or str(_USUAL_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise ConfigError(f"TOKENMILL_STALL_SECONDS must be above 0 and up to 1e6, not {text!r}.")
    return seconds
