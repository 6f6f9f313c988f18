"""The errors that tokenmill raises on purpose. Each message is written for the user."""


class TokenmillError(Exception):
    """The base of them all."""

    def __reduce__(self) -> tuple[object, ...]:
        """They cross processes, whatever arguments their constructors take."""
        return _restored, (type(self), self.args), vars(self)


def _restored(kind: type[TokenmillError], args: tuple[object, ...]) -> TokenmillError:
    return kind.__new__(kind, *args)


class ConfigError(TokenmillError, ValueError):
    """An engine option or environment variable has a value that cannot be used."""


class ModelLoadError(TokenmillError):
    """The model cannot be found, read or fitted into memory."""


class BadRequestError(TokenmillError, ValueError):
    """The request is at fault. `param` names the argument, where one is to blame."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(BadRequestError):
    """The prompt does not fit the context window."""

    def __init__(
        self,
        prompt_tokens: int,
        context_window: int,
        param: str | None = None,
        at_least: bool = False,
        remedy: str | None = None,
    ) -> None:
        """A `remedy` is for an input that needs no room for a reply."""
        count = f"more than {prompt_tokens}" if at_least else prompt_tokens
        # Clients know this error by its first five words, or by "prompt is too long".
        problem = (
            f"the prompt has {count} tokens and the reply needs at least one. "
            "The prompt is too long; shorten it."
        )
        if remedy is not None:
            problem = f"{param} has {count} tokens. {remedy}"
        super().__init__(
            f"This model's maximum context length is {context_window} tokens, but {problem}", param
        )
        self.prompt_tokens = prompt_tokens
        self.context_window = context_window


class GenerationError(TokenmillError, RuntimeError):
    """This request failed while it ran. The engine and the other requests carry on."""


class ConstraintError(GenerationError):
    """In the middle of a reply, the request's grammar proved too complex or allowed no token."""


class StepError(GenerationError):
    """A step could not run, as for want of memory. It fails its requests, and not the engine."""


class EngineClosedError(TokenmillError, ValueError):
    """The engine was terminated or unloaded."""


class EngineDeadError(TokenmillError, RuntimeError):
    """The engine's loop failed or stopped advancing. `reload()` starts a new one."""


class EngineStalledError(EngineDeadError):
    """Its step is still running, and so keeps its memory and the threads that others share."""


class TransferError(TokenmillError):
    """A prompt's KV cache did not get from a prefill worker to a decoder."""


class ClusterError(TokenmillError):
    """The cluster cannot be reached or started, or cannot hold what is asked of it."""


class ServerError(TokenmillError):
    """A client's call failed. `status` is the HTTP status, or None if no answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
