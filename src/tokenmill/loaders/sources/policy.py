"""Whether models may be downloaded, and whether a cached copy counts."""

from enum import Enum

from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.system import variables


class Policy(Enum):
    ON = "use the cache, else download"
    OFF = "take only local paths"
    REDO = "download again"
    READONLY = "use the cache, and never download"


def download_policy() -> Policy:
    variable = variables.DOWNLOAD_POLICY.name_in_use
    value = variables.DOWNLOAD_POLICY.read().strip().upper() or "ON"
    if value not in Policy.__members__:
        raise ConfigError(f"{variable} must be {', '.join(Policy.__members__)}, not {value!r}.")
    return Policy[value]


def refuse_under(policy: Policy, name: str) -> None:
    if download_policy() is policy:
        reason = "is not a local path" if policy is Policy.OFF else "is not wholly in the cache"
        variable = variables.DOWNLOAD_POLICY.name_in_use
        raise ModelLoadError(f"{name} {reason}, and {variable} is {policy.name}. Set it to ON.")
