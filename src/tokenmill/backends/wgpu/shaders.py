"""Assembles a shader from declarations and the sources in `kernels/`."""

from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

from tokenmill.backends.wgpu.batch_words import TOKEN_FIELDS, WORDS
from tokenmill.backends.wgpu.lowered import Shader
from tokenmill.ir.state import PAGE_TOKENS

_SHARED_CONSTANTS = {
    **{name.upper(): WORDS[name] for name in ("tokens_at", "outputs_at", "groups_at")},
    **{name.upper(): index for index, name in enumerate(TOKEN_FIELDS)},
    "TOKEN_FIELDS": len(TOKEN_FIELDS),
    "PAGE": PAGE_TOKENS,
}

_READABLE = """\
const HAS_{NAME} = true;
@group(0) @binding({binding}) var<storage, {access}> {name}_data: array<{type}>;
fn {name}_at(row: u32, column: u32) -> u32 {{
    return (row - u32(batch[own.{name}_base])) * own.{name}_stride + own.{name}_start + column;
}}
fn {name}(row: u32, column: u32) -> {type} {{ return {name}_data[{name}_at(row, column)]; }}"""
_WRITABLE = """\
fn set_{name}(row: u32, column: u32, value: {type}) {{
    {name}_data[{name}_at(row, column)] = value;
}}"""
_ABSENT = """\
const HAS_{NAME} = false;
fn {name}(row: u32, column: u32) -> f32 {{ return 0.0; }}"""
_FORMULA = "fn result(row: u32, column: u32) -> f32 {{ return {formula}; }}"


class Binding(NamedTuple):
    """Gives the sources `name(row, column)`, `HAS_NAME`, and `set_name` if it is written."""

    name: str
    type: str | None
    """None for an optional operand that is absent, and reads as 0."""
    is_written: bool


def choice(name: str, options: Iterable[str], chosen: str) -> Mapping[str, int]:
    """Constants that number the options, and the constant `name` with the chosen one's number."""
    numbers = {option.upper(): number for number, option in enumerate(options)}
    return numbers | {name: numbers[chosen.upper()]}


@lru_cache(maxsize=1024)
def assemble(
    sources: tuple[str, ...],
    formula: str | None,
    constants: tuple[tuple[str, int | bool], ...],
    numbers: tuple[tuple[str, str], ...],
    bindings: tuple[Binding, ...],
) -> Shader:
    """`numbers` are the names and types of the fields of `own`. `formula` becomes `result`."""
    all_constants = (*_SHARED_CONSTANTS.items(), *constants)
    lines = [f"const {name} = {str(value).lower()};" for name, value in all_constants]
    lines.append(f"struct Own {{ {', '.join(f'{name}: {type}' for name, type in numbers)} }}")
    lines.append("@group(0) @binding(0) var<uniform> own: Own;")
    writes: list[bool] = []
    for name, type, is_written in bindings:
        words = {"name": name, "NAME": name.upper(), "type": type}
        if type is None:
            lines.append(_ABSENT.format(**words))
            continue
        writes.append(is_written)
        access = "read_write" if is_written else "read"
        lines.append(_READABLE.format(binding=len(writes), access=access, **words))
        if is_written:
            lines.append(_WRITABLE.format(**words))
    if formula is not None:
        lines.append(_FORMULA.format(formula=formula))
    return Shader("\n".join([*lines, *map(_source, ("batch", *sources))]), tuple(writes))


@cache
def _source(name: str) -> str:
    return (files("tokenmill.backends.wgpu") / "kernels" / f"{name}.wgsl").read_text("utf-8")
