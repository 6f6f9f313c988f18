"""The errors that tokenmill raises on purpose. Each message is written for the user."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

FieldPath = tuple[str | int, ...]
"""The keys and indices that lead to a field, such as ("tools", 0, "name")."""
FieldNames = Callable[[FieldPath], FieldPath]
"""From a path within our `Request` to the path under which a client has sent that field."""


def path_text(path: Sequence[str | int]) -> str:
    """As in `tools[0].name`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]


class TokenmillError(Exception):
    """The base of them all. `code` names the kind of failure, for programs and for dialects."""

    code = "internal_error"

    def __reduce__(self) -> tuple[object, ...]:
        """Lets an error cross processes, whatever arguments its constructor takes."""
        return _restored, (type(self), self.args), vars(self)


def _restored(kind: type[TokenmillError], args: tuple[object, ...]) -> TokenmillError:
    return kind.__new__(kind, *args)


class ConfigError(TokenmillError, ValueError):
    """An engine option or environment variable has a value that cannot be used."""

    code = "invalid_config"


class ModelLoadError(TokenmillError):
    """The model cannot be found, read or fitted into memory."""

    code = "model_load_failed"


class ModelNotFoundError(ModelLoadError):
    """Neither the library nor the hub has a model of this name."""

    code = "model_not_found"


class LibraryError(ModelLoadError):
    """The library refuses a name or a change, such as the removal of another program's files."""

    code = "library_refused"


class BadRequestError(TokenmillError, ValueError):
    """The request is at fault. `path` leads to the field, where one is to blame.

    The message is kept as pieces of text and paths, so that it can show a client's own field names.
    """

    code = "invalid_request"

    def __init__(
        self, message: str | list[str | FieldPath], path: str | FieldPath | None = None
    ) -> None:
        self.path: FieldPath = (path,) if isinstance(path, str) else path or ()
        self._set_message([message] if isinstance(message, str) else message)

    @staticmethod
    def at(field: str | FieldPath, *rest: str | FieldPath) -> "BadRequestError":
        """An error whose message starts with the field's name, and goes on with `rest`."""
        path = (field,) if isinstance(field, str) else field
        return BadRequestError([path, *rest], path)

    @property
    def param(self) -> str | None:
        """The path as text."""
        return path_text(self.path) or None

    def _set_message(self, pieces: list[str | FieldPath]) -> None:
        self._pieces = pieces
        self.args = ("".join(p if isinstance(p, str) else path_text(p) for p in pieces),)


@contextmanager
def reported_as(names: FieldNames, prefix: str = "") -> Iterator[None]:
    """Make a BadRequestError within the block name fields as `names` does, after `prefix`."""
    try:
        yield
    except BadRequestError as error:
        error.path = error.path and names(error.path)
        pieces = [piece if isinstance(piece, str) else names(piece) for piece in error._pieces]
        error._set_message([prefix, *pieces])
        raise


class ContextLengthError(BadRequestError):
    """The prompt does not fit the context window."""

    code = "context_length_exceeded"

    def __init__(
        self,
        prompt_tokens: int,
        context_window: int,
        path: FieldPath,
        at_least: bool = False,
        remedy: str | None = None,
    ) -> None:
        """A `remedy` is for an input that needs no room for a reply."""
        count = f"more than {prompt_tokens}" if at_least else prompt_tokens
        # Clients know this error by its first five words, or by "prompt is too long".
        opening = f"This model's maximum context length is {context_window} tokens, but "
        if remedy is None:
            problem = f"the prompt has {count} tokens and the reply needs at least one."
            super().__init__(f"{opening}{problem} The prompt is too long; shorten it.", path)
        else:
            super().__init__([opening, path, f" has {count} tokens. {remedy}"], path)
        self.prompt_tokens = prompt_tokens
        self.context_window = context_window

    def explain(self, *pieces: str | FieldPath) -> None:
        """Add who has set the limit, where that is not the model."""
        self._set_message([*self._pieces, " ", *pieces])


class GenerationError(TokenmillError, RuntimeError):
    """This request failed while it ran. The engine and the other requests carry on."""

    code = "generation_failed"


class ConstraintError(GenerationError):
    """In the middle of a reply, the request's grammar proved too complex or allowed no token."""

    code = "constraint_failed"


class StepError(GenerationError):
    """A step could not run, as for want of memory. It fails its requests, and not the engine."""


class EngineClosedError(TokenmillError, ValueError):
    """The engine was terminated or unloaded."""

    code = "engine_closed"


class EngineDeadError(TokenmillError, RuntimeError):
    """The engine's loop failed or stopped advancing. `reload()` starts a new one."""

    code = "engine_failed"


class EngineStalledError(EngineDeadError):
    """Its step is still running, and so keeps its memory and the threads that others share."""


class TransferError(TokenmillError):
    """A prompt's KV cache did not get from a prefill worker to a decoder."""

    code = "transfer_failed"


class ClusterError(TokenmillError):
    """The cluster cannot be reached or started, or cannot hold what is asked of it."""

    code = "cannot_deploy"


class ServerError(TokenmillError):
    """A client's call failed. `status` is the HTTP status, or None if no answer came."""

    code = "call_failed"

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
