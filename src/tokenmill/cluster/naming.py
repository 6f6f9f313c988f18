"""What things are called in Ray Serve."""

import hashlib
import json
import re
from importlib.metadata import version

from tokenmill.catalog.schema import ModelEntry, Pool

NAMESPACE = "tokenmill"
INGRESS_APP = "tokenmill-ingress"
MODEL_PREFIX = "tokenmill-model-"
PREFILL_PREFIX = "tokenmill-prefill-"
DEPLOYMENT = "main"

# The keys of an entry that can change while its replicas run.
_RECONFIGURABLE_KEYS = {
    "aliases",
    "replicas",
    "autoscaling",
    "routing",
    "predict",
    "start_timeout_s",
}


def app_of(model: str, pool: Pool = "decode") -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", model)[-40:].strip("-")
    prefix = MODEL_PREFIX if pool == "decode" else PREFILL_PREFIX
    return f"{prefix}{readable}-{digest(model)[:8]}"


def version_of(entry: ModelEntry, pool: Pool = "decode") -> str:
    """A digest of the settings whose change replaces the pool's replicas."""
    fields = entry.pools[pool].model_dump(mode="json", exclude={*_RECONFIGURABLE_KEYS, "prefill"})
    return digest(fields, entry.prefill is not None, version("tokenmill"))


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
