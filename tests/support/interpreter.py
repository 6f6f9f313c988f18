"""Makes Triton 3.6's interpreter quicker, and teaches it a card's narrow floats and inline PTX."""

import re
import threading
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tokenmill.backends.torch.kernels import attention, recurrent

NARROW_FLOATS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
}
_patched_languages = set()
_one_launch = threading.Lock()


def _patch_lang_tensor(tensor, scope, usual=interpreter._patch_lang_tensor):
    """It calls int() on arrays of one number, which NumPy now refuses."""
    usual(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patch_lang_core(lang, scope, usual=interpreter._patch_lang_core):
    """Its table from each type to itself lacks AMD's 8-bit floats."""
    usual(lang, scope)
    scope.set_attr(lang.dtype, "to_ir", lambda self, builder: self)


def _launch(executor, *arguments, usual=interpreter.GridExecutor.__call__, **named):
    """The interpreter's state is global, and the ranks of a test are threads."""
    with _one_launch:
        _patched_languages.clear()
        usual(executor, *arguments, **named)


def _call(function, *arguments, **named):
    """It would patch the whole language again for each call of a function within a kernel."""
    if (key := id(function.fn.__globals__)) not in _patched_languages:
        interpreter._patch_lang(function.fn)
        _patched_languages.add(key)
    return function.rewrite()(*arguments, **named)


def _numbers(handle):
    kind = NARROW_FLOATS.get(handle.dtype.scalar.name)
    return handle.data if kind is None else handle.data.view(kind).astype(np.float32)


def _rounded(numbers, kind):
    """The interpreter holds narrow floats as their bits."""
    held = interpreter._get_np_dtype(kind.scalar)
    return TensorHandle(
        numbers.astype(NARROW_FLOATS.get(kind.scalar.name, held)).view(held), kind.scalar
    )


def _cast(builder, source, kind, rounding=None):
    return _rounded(_numbers(source), kind)


def _multiply(builder, a, b):
    return _rounded(_numbers(a) * _numbers(b), a.dtype)


def _fma(builder, a, b, c):
    return _rounded(_numbers(a).astype(np.float64) * _numbers(b) + _numbers(c), c.dtype)


def _dot(builder, a, b, start, *precision):
    """The sums are in float64, so that the order which BLAS chooses for a shape does not show."""
    product = _numbers(a).astype(np.float64) @ _numbers(b).astype(np.float64)
    return _rounded(product + start.data, start.dtype)


def _permute_bytes(low, high, selector):
    assert not (selector & 0x8888).any(), "the mode that spreads a sign is not emulated"
    source = high.astype(np.uint64) << 32 | low
    picked = ((source >> 8 * (selector >> 4 * n & 7) & 255) << 8 * n for n in range(4))
    return sum(picked).astype(np.uint32)


def _fma_of_pairs(*registers):
    a, b, c = (own.view(ml_dtypes.bfloat16).astype(np.float64) for own in registers)
    return (a * b + c).astype(ml_dtypes.bfloat16).view(np.uint32)


PTX = {
    "mov.b32": np.copy,
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "shr.u32": np.right_shift,
    "prmt.b32": _permute_bytes,
    "fma.rn.bf16x2": _fma_of_pairs,
}


def _inline_ptx(builder, text, constraints, arguments, kinds, is_pure, pack):
    """For one argument, of which two 16-bit elements fill a register."""
    (given,) = arguments
    words = np.ascontiguousarray(given.data).view(np.uint32)
    registers = {f"${len(kinds)}": words}
    for name, operands in re.findall(r"^(\w\S+) (.*);$", text, re.MULTILINE):
        result, *sources = operands.split(", ")
        read = (
            np.full_like(words, int(own, 0)) if own[0].isdigit() else registers[own]
            for own in sources
        )
        registers[result] = PTX[name](*read)
    return SimpleNamespace(
        get_result=lambda n: TensorHandle(registers[f"${n}"].view(np.uint16), kinds[n].scalar)
    )


def extend_interpreter():
    # Its time goes with the number of programs, and not with their size.
    attention._WANTED_PROGRAMS, recurrent._CHANNELS, recurrent._VALUE_LANES = 6, 1024, 64
    interpreter._patch_lang_tensor = _patch_lang_tensor
    interpreter._patch_lang_core = _patch_lang_core
    interpreter.GridExecutor.__call__ = _launch
    interpreter.InterpretedFunction.__call__ = _call
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.create_fmul = _multiply
    InterpreterBuilder.create_fma = _fma
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_inline_asm = _inline_ptx
