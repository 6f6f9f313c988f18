"""How an option is declared, and how its values are validated.

An option is a field of a plain dataclass, annotated with `Option`:

    max_queue: Annotated[int, Option("Requests that may wait.", ge=0)] = 256

pydantic reads the annotation to validate values and to write the model file's JSON schema, and
`cli.option_flags` reads it to make the flag.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args

from tokenmill.config.credentials import masked
from tokenmill.contracts.errors import ConfigError

SIZE = "a size such as '20GB', or a number of bytes"


@dataclasses.dataclass(eq=False, repr=False)
class Option:
    """The help, the range and the flag of one option. Its type and default are the field's."""

    help: str
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    check: Callable[[Any], object] | None = None
    """Raises ValueError for a value that has the right type but cannot be used."""
    expected: str | None = None
    """Completes "should be", in place of pydantic's message."""
    flags: tuple[str, ...] = ()
    """By default, the field's name with dashes."""
    metavar: str | None = None
    envvar: str | None = None
    parse: Callable[[Any], object] | None = None
    """Reads the flag's text, where that is not a plain value or a list."""
    repeats: bool = False
    """Whether the flag may be given several times, so that `parse` gets a list."""
    hidden: bool = False
    """Whether `--help` leaves the flag out."""
    without_effect: str | None = None
    """Why the option does nothing here, if it is accepted only for MLC LLM's programs."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import Field, WrapValidator

        if source in (bool, bool | None):
            return handler(source)
        bounds = Field(ge=self.ge, gt=self.gt, le=self.le)
        return handler.generate_schema(Annotated[source, bounds, WrapValidator(self._validate)])

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"description": self.help}

    def _validate(self, value: object, validate_type: Callable[[object], object]) -> object:
        try:
            if isinstance(value, bool):  # pydantic would take it for 1 or 0.
                raise ValueError("Input should not be true or false")
            value = validate_type(value)
            if self.check is not None and value is not None:
                self.check(value)
        except ValueError:
            if self.expected is None:
                raise
            raise ValueError(f"Input should be {self.expected}") from None
        return value


class OptionError(ConfigError):
    """Options contradict each other. `option` is the field to blame, for a model file's line."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


class Declaration(NamedTuple):
    """An option together with the field that carries it."""

    name: str
    type: Any
    default: Any
    is_secret: bool
    """Messages never show the value of a field that has `repr=False`."""
    option: Option

    @property
    def flags(self) -> tuple[str, ...]:
        return self.option.flags or ("--" + self.name.replace("_", "-"),)

    @property
    def flag(self) -> str:
        """The first name, without the negative form of a switch such as `--a/--no-a`."""
        return self.flags[0].partition("/")[0]

    def validate(self, value: object, written_as: str) -> Any:
        """Convert and check a value. An error calls the option what the user has `written_as`."""
        if type(value) is type(self.default) and value == self.default:
            return value  # Most are at their default, and start-up builds no validator for them.
        from pydantic import TypeAdapter, ValidationError

        annotated: Any = Annotated[self.type, self.option]
        try:
            return TypeAdapter(annotated).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, ConfigError):
            raise ConfigError(f"{written_as}: {cause}")
        rule = str(cause or problem["msg"]).removeprefix("Input ")
        shown = "" if self.is_secret else f" It is {masked(problem['input'])!r}."
        raise ConfigError(f"{written_as} {rule}.{shown}")


@cache
def options_of(kind: type) -> Mapping[str, Declaration]:
    """The options that a dataclass declares, by name. Its other fields are not options."""
    declared = {}
    for field in dataclasses.fields(kind):
        match get_args(field.type):
            case (value_type, Option() as option):
                factory = field.default_factory
                default = field.default if factory is dataclasses.MISSING else factory()
                declared[field.name] = Declaration(
                    field.name, value_type, default, not field.repr, option
                )
    return declared


def validate(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert and check those of the values that are options of `kind`, and keep the others."""
    declared = options_of(kind)
    return {
        name: declared[name].validate(value, name) if name in declared else value
        for name, value in values.items()
    }


def from_environment(kind: type) -> dict[str, Any]:
    """The options of `kind` whose environment variables are set."""
    values = {}
    for name, declared in options_of(kind).items():
        option = declared.option
        if option.envvar is not None and (text := os.environ.get(option.envvar)):
            values[name] = text if option.parse is None else option.parse(text)
    return values


def read_size(value: int | str | None, name: str = "A size") -> int | None:
    """The bytes of a size such as "20GB" or "1.5GiB"."""
    if value is None:
        return None
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        size = 0
    if size <= 0:
        raise ConfigError(f"{name} should be {SIZE}. It is {value!r}.")
    return size


def refuse_empty(value: object) -> None:
    if not value:
        raise ValueError


def ignored_option(reason: str) -> Option:
    help = f"Accepted for MLC LLM's programs. It has no effect: {reason}."
    return Option(help, hidden=True, without_effect=reason)


def size_option(help: str) -> Option:
    return Option(help, check=read_size, expected=SIZE, metavar="SIZE")
