"""One message for the many ways in which Python, C++ and libraries report a refused allocation."""

import errno
import resource

_LIMITS = {resource.RLIMIT_AS: "ulimit -v", resource.RLIMIT_DATA: "ulimit -d"}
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
        # Only these types are searched, since other messages may quote a client's text.
        is_untyped = type(error) in (RuntimeError, ImportError, OSError)
        if is_untyped and any(phrase in str(error) for phrase in _PHRASES):
            return True
        error = error.__cause__
    return False


def out_of_memory_message() -> str:
    limits = [
        f" `{command}` limits this process to {limit / 1e6:,.0f} MB."
        for kind, command in _LIMITS.items()
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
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
