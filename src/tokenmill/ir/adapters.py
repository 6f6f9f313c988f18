"""Adds low-rank adapters to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from tokenmill.ir.ops import Branches, Linear, Op, Program, Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer


def adapter_weights(adapter: int, weight: str) -> tuple[str, str]:
    """The names of the matrix that narrows to the rank, and of the one that widens again."""
    return f"adapter {adapter} down {weight}", f"adapter {adapter} up {weight}"


def adaptable_weights(plan: ModelPlan) -> list[str]:
    return [op.weight for op in plan.programs["main"].ops if isinstance(op, Linear)]


def with_adapters(plan: ModelPlan, ranks: Sequence[Mapping[str, int]]) -> ModelPlan:
    """Each adapter has a rank for each weight that it changes."""
    trace, main = Tracer(), plan.programs["main"]
    sources = count(len(main.ops))

    def branch(adapter: int, op: Linear) -> Program | None:
        if (rank := ranks[adapter].get(op.weight)) is None:
            return None
        down, up = adapter_weights(adapter, op.weight)

        def body(x: Value) -> Value:
            narrow = trace.linear(x, trace.weight({down: rank}, x.width, "adapter"))
            return trace.linear(narrow, trace.weight({up: op.out.width}, rank, "adapter"))

        return trace.branch(op.x.width, body)

    adapted: list[Op] = []
    for op in main.ops:
        if not isinstance(op, Linear) or not any(op.weight in own for own in ranks):
            adapted.append(op)
            continue
        base = replace(op.out, source=next(sources))
        programs = tuple(branch(adapter, op) for adapter in range(len(ranks)))
        adapted += [replace(op, out=base), Branches(op.out, op.x, programs, base)]
    programs_by_name = {**plan.programs, "main": replace(main, ops=tuple(adapted))}
    return replace(plan, programs=programs_by_name, weights={**plan.weights, **trace.weights})
