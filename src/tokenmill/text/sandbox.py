"""The Jinja environment that chat templates are written for, with bounds on their work."""

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_LOOP_TURNS = 2_000_000
_MAX_REPEATED_LENGTH = 1_000_000
_MAX_POWER_BITS = 4096
# No template can spell this name.
_TURNS_LEFT = "turns left"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Kimi's templates keep a queue. The bound on loops also bounds its length.
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left)):
            repeats = isinstance(value, str | list | tuple) and isinstance(count, int)
            if repeats and len(value) * count > _MAX_REPEATED_LENGTH:
                _reject("it builds a value that is too long")
        is_power = operator == "**" and isinstance(left, int) and isinstance(right, int)
        if is_power and left.bit_length() * right > _MAX_POWER_BITS:
            _reject("it builds a number that is too large")
        return super().call_binop(context, operator, left, right)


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
    if isinstance(value, Iterator):  # What Jinja's `map` and `select` give.
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters.update(tojson=_to_json, count_turns=_count_turns)
        environment.globals["raise_exception"] = _reject
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        tree = environment.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(
                loop.iter, "count_turns", [], [], None, None, lineno=loop.lineno
            )
        self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]

    def render(self, variables: Mapping[str, Any]) -> str:
        # A template may change lists, and its caller may render them again.
        own = _copied(dict(variables))
        return self._template.render({**own, _TURNS_LEFT: [_MAX_LOOP_TURNS]})


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
