"""A back end's table of the operations that it runs, by which it refuses all others."""

import importlib
from collections.abc import Callable
from typing import Generic, TypeVar

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.ops import Op
from tokenmill.ir.plan import ModelPlan

Handler = TypeVar("Handler")


class OpTable(Generic[Handler]):
    """Each entry is made by the function that implements it, so the two cannot drift apart."""

    def __init__(self, package: str | None = None) -> None:
        """`package` has a module for each `Op.topic`, which is imported when it is first needed."""
        self._package = package
        self.options: dict[type[Op], frozenset[str]] = {}
        """The operations that it runs, each with the options of `Op.options` that it has."""
        self._handlers: dict[type[Op], Handler] = {}

    def runs(self, kind: type[Op], *options: str) -> Callable[[Handler], Handler]:
        """Decorates the function that runs or lowers this kind of operation with these options."""

        def register(handler: Handler) -> Handler:
            self.options[kind] = frozenset(options)
            self._handlers[kind] = handler
            return handler

        return register

    def handler(self, op: Op) -> Handler:
        self._import_topic(op)
        return self._handlers[type(op)]

    def lacks(self, op: Op) -> str | None:
        """What the back end would need for this operation, in words that follow "cannot run"."""
        self._import_topic(op)
        name = f"the operation {type(op).__name__}"
        if type(op) not in self.options:
            return f"{op.title} ({name})" if op.title else name
        used = (option for option, is_used in op.options().items() if is_used)
        missing = [option for option in used if option not in self.options[type(op)]]
        return f"{name} with {' and '.join(missing)}" if missing else None

    def refusal(self, plan: ModelPlan) -> str | None:
        """The first thing in the plan that the back end lacks."""
        operations = (op for program in plan.programs.values() for op in program.ops)
        return next(filter(None, map(self.lacks, operations)), None)

    def require(self, plan: ModelPlan, device: str) -> None:
        if (refused := self.refusal(plan)) is not None:
            raise ModelLoadError(f"{device} cannot run {refused}.")

    def _import_topic(self, op: Op) -> None:
        if op.topic and self._package and type(op) not in self._handlers:
            importlib.import_module(f"{self._package}.{op.topic}")
