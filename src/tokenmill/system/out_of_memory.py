"""One message for the many ways in which Python, C++ and libraries report a refused allocation."""

import errno
import sys

_WINDOWS_COMMIT_LIMIT = 1455  # "The paging file is too small"
# Failures that have no type of their own: of C++, a thread's stack, the dynamic loader and torch.
_PHRASES = (
    "std::bad_alloc",
    "can't start new thread",
    "failed to map segment from shared object",
    "cannot map zero-fill pages",
    "Cannot allocate memory",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that it was raised from, is a refused allocation."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        if getattr(error, "winerror", None) == _WINDOWS_COMMIT_LIMIT:
            return True
        # Only these types are searched, since other messages may quote a client's text.
        is_untyped = type(error) in (RuntimeError, ImportError, OSError)
        if is_untyped and any(phrase in str(error) for phrase in _PHRASES):
            return True
        error = error.__cause__
    return False


def _limits() -> dict[str, int]:
    """The bytes that the shell's commands have limited this process to."""
    if sys.platform == "win32":
        return {}
    import resource

    kinds = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
    limits = {command: resource.getrlimit(kind)[0] for command, kind in kinds.items()}
    return {key: limit for key, limit in limits.items() if limit != resource.RLIM_INFINITY}


def out_of_memory_message() -> str:
    limits = [
        f" `{command}` limits this process to {limit / 1e6:,.0f} MB."
        for command, limit in _limits().items()
    ]
    return (
        f"There is not enough memory.{''.join(limits)} Allow more, or use a smaller model, "
        "a quantization such as q4, or a lower max_total_sequence_length."
    )


def plain_message(error: BaseException, *expected: type[BaseException]) -> str | None:
    """What to tell the user of too little memory or an `expected` error. None for any other."""
    if is_out_of_memory(error):
        return out_of_memory_message()
    return str(error) if isinstance(error, expected) else None
