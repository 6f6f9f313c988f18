"""The Jinja environment that chat templates are written for, with bounds on their work."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tokenmill.text.template_memory import MemoryBudget

_MAX_LOOP_TURNS = 2_000_000
_MAX_REPEATED_LENGTH = 1_000_000
_MAX_NUMBER_BITS = 4096
_JINJAS_KEYWORDS = ("_loop_vars", "_block_vars")
# No template can spell this name.
_TURNS_LEFT = "turns left"
# Unset while Jinja compiles, which keeps it from computing constant expressions without a bound.
_budget: ContextVar[MemoryBudget] = ContextVar("template memory")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the output of a template, a macro or a block with this."""
        return _budget.get().join(pieces)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            args = tuple(map(_listed, args))
            own = [value for name, value in kwargs.items() if name not in _JINJAS_KEYWORDS]
            budget.check_call(method.__name__, subject, [*args, *own])
        return budget.hold(super().call(context, function, *args, **kwargs))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Kimi's templates keep a queue. The bound on loops also bounds its length.
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left)):
            repeats = isinstance(value, str | list | tuple) and isinstance(count, int)
            if repeats and len(value) * count > _MAX_REPEATED_LENGTH:
                _reject("it builds a value that is too long")
        budget = _budget.get()
        if isinstance(left, int) and isinstance(right, int):
            bits = {"*": left.bit_length() + right.bit_length(), "**": left.bit_length() * right}
            if bits.get(operator, 0) > _MAX_NUMBER_BITS:
                _reject("it builds a number that is too large")
        elif operator == "%":
            budget.check_call(operator, left, [right])
        return budget.hold(super().call_binop(context, operator, left, right))


class _Bounded(NodeTransformer):
    """Sends what the sandbox has no hook for through filters of our own."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "count_turns")
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_filtered(piece, "count_piece") for piece in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(nodes.List(node.nodes, lineno=node.lineno), "join")

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "hold") if isinstance(node.arg, nodes.Slice) else node

    def visit_List(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "hold")

    visit_Dict = visit_List


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters get Jinja's context or environment ahead of their value.
    place = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        budget, subject, others = _budget.get(), args[place], args[place + 1 :]
        if name in ("join", "tojson", "sum"):  # These would read an iterator unseen.
            subject = _listed(subject)
        budget.check_call(name, subject, [*others, *kwargs.values()])
        return budget.hold(function(*args[:place], subject, *others, **kwargs))

    return bounded


def _listed(value: Any) -> Any:
    """Jinja's `map` and `select` give iterators."""
    return list(value) if isinstance(value, Iterator) else value


def _count_piece(value: Any) -> Any:
    budget = _budget.get()
    budget.count_piece()
    if isinstance(value, str):
        return value
    budget.check_written(value)
    return budget.hold(str(value))


def _raise_exception(message: object) -> NoReturn:
    _budget.get().check_written(message)
    _reject(str(message))


def _strftime_now(format: str) -> str:
    _budget.get().check_call("%", format, [])
    return datetime.now().strftime(format)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@jinja2.pass_context
def _count_turns(context: Context, iterable: Iterable[Any]) -> list[Any]:
    items = list(iterable)
    turns_left = context[_TURNS_LEFT]
    turns_left[0] -= len(items)
    if turns_left[0] < 0:
        _reject(f"it loops more than {_MAX_LOOP_TURNS} times")
    return items


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters.update(tojson=_to_json, count_turns=_count_turns)
        for name, function in list(environment.filters.items()):
            environment.filters[name] = _bounded_filter(name, function)
        environment.filters.update(
            count_piece=_count_piece, hold=lambda value: _budget.get().hold(value)
        )
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        del environment.globals["lipsum"]
        tree = _Bounded().visit(environment.parse(source))
        self._template = environment.from_string(tree.set_environment(environment))

    def render(self, variables: Mapping[str, Any]) -> str:
        # A template may change lists, and its caller may render them again.
        own = _copied(dict(variables))
        outer = _budget.set(MemoryBudget(own))
        try:
            return self._template.render({**own, _TURNS_LEFT: [_MAX_LOOP_TURNS]})
        finally:
            _budget.reset(outer)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
