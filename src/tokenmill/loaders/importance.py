"""How much each input of a matrix matters, as far as the weights alone can tell."""

from collections.abc import Callable

from tokenmill.contracts.batch import F32
from tokenmill.ir.ops import Linear, RmsNorm
from tokenmill.ir.plan import ModelPlan


def importance_from_norms(plan: ModelPlan, name: str, vector: Callable[[str], F32]) -> F32 | None:
    """An input that a norm makes larger carries its weights' errors further."""
    import os

    if os.environ.get("QN", "1") == "0":
        return None
    for program in plan.programs.values():
        norms = {op.out: op for op in program.ops if isinstance(op, RmsNorm)}
        for op in program.ops:
            if isinstance(op, Linear) and op.weight == name and op.x in norms:
                if os.environ.get("QN") == "head" and not plan.weights[name].is_vocabulary:
                    return None
                gains = vector(norms[op.x].weight)
                return tempered(gains * gains) if len(gains) == op.x.width else None
    return None


def tempered(mean_squares: F32) -> F32:
    """No input counts as nothing, and their mean is about 1."""
    import os

    relative: F32 = mean_squares / max(float(mean_squares.mean()), 1e-30) + float(
        os.environ.get("QT", "0.01")
    )
    return relative
