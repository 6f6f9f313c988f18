"""What ranks must have in common. Ranks that differ would give wrong results, and no error."""

import hashlib
from collections.abc import Mapping
from importlib.metadata import version

from tokenmill.contracts.backend import Backend, WeightSource
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import unstacked

_VECTORS_COMPARED = 8


def identity_of(
    plan: ModelPlan, weights: WeightSource, backend: Backend | None = None
) -> dict[str, str]:
    """A fingerprint of the model, by aspects that an error message can name.

    Shards compute some values twice, so they give their `backend` too. Stages may differ in it.
    """
    specs = unstacked(plan.weights)
    vectors = [name for name, spec in specs.items() if spec.columns is None]
    matrices = [name for name, spec in specs.items() if spec.columns is not None]
    adapters = [name for name in matrices if specs[name].role == "adapter"]
    own = [name for name in matrices if specs[name].role != "adapter"]
    model = hashlib.sha256(
        repr((plan.programs, [weights.parts(name) for name in matrices])).encode()
    )
    for name in vectors[-_VECTORS_COMPARED:]:
        model.update(weights.vector(name).tobytes())
    for name in (*own[len(own) // 2 :][:1], *own[-1:], *adapters):
        model.update(next(weights.parts(name)[0].slabs()).expanded().codes.tobytes())
    identity = {"its version of tokenmill": version("tokenmill")}
    if backend is not None:
        identity["its device or instruction set (see TOKENMILL_ISA)"] = backend.kernels
    return identity | {"its model": model.hexdigest()}


def require_same(leader: Mapping[str, str], own: Mapping[str, str]) -> None:
    for aspect, value in own.items():
        if leader.get(aspect) != value:
            raise ModelLoadError(f"It differs from the leader in {aspect}.")
