"""Whether models may be downloaded, and whether a cached copy counts."""

import os
from enum import Enum

from tokenmill.contracts.errors import ConfigError, ModelLoadError

_VARIABLES = ("TOKENMILL_DOWNLOAD_POLICY", "MLC_DOWNLOAD_CACHE_POLICY")


class Policy(Enum):
    ON = "use the cache, else download"
    OFF = "take only local paths"
    REDO = "download again"
    READONLY = "use the cache, and never download"


def download_policy() -> Policy:
    variable = _variable()
    value = os.environ.get(variable, "").strip().upper() or "ON"
    if value not in Policy.__members__:
        raise ConfigError(f"{variable} must be {', '.join(Policy.__members__)}, not {value!r}.")
    return Policy[value]


def refuse_under(policy: Policy, name: str) -> None:
    if download_policy() is policy:
        reason = "is not a local path" if policy is Policy.OFF else "is not wholly in the cache"
        raise ModelLoadError(f"{name} {reason}, and {_variable()} is {policy.name}. Set it to ON.")


def _variable() -> str:
    return next((name for name in _VARIABLES if os.environ.get(name)), _VARIABLES[0])
