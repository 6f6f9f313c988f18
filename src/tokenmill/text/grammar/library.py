"""Runs llguidance's compiler within limits, and shortens its errors."""

import re
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from llguidance import LLParserLimits

from tokenmill.contracts.errors import ConstraintError

Result = TypeVar("Result")

# Verbose errors would quote the reply and the whole grammar.
LIMITS = LLParserLimits(verbose_errors=False)

_COMPILE_SECONDS = 10
_STACK_BYTES = 512 * 2**20
_LONGEST_EXPLANATION = 400
_LISTING = re.compile(r"[0-9]* *\|.*|\^+|<non-verbose/>")
_stack_size_lock = threading.Lock()


def run_compiler(work: Callable[[], Result]) -> Result:
    """Run on a deep stack: the compiler recurses along rules, and an overflow kills the process."""
    result: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # A panic in the library is no Exception.
            result.set_exception(ConstraintError(explain(str(error))))

    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="tokenmill-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    try:
        return result.result(_COMPILE_SECONDS)
    except futures.TimeoutError:
        raise ConstraintError(f"it does not compile in {_COMPILE_SECONDS} seconds") from None


def explain(error: str) -> str:
    """One line, without the listing of the grammar that the library appends."""
    lines = (line.strip() for line in error.partition("<backtrace>")[0].splitlines())
    text = " ".join(line for line in lines if line and not _LISTING.fullmatch(line))
    return text if len(text) <= _LONGEST_EXPLANATION else text[:_LONGEST_EXPLANATION] + "…"
