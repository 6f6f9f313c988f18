"""The chat's prompt: line editing, history and multi-line input."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from tokenmill.cli.output import notice
from tokenmill.contracts.errors import BadRequestError
from tokenmill.system.storage import home


def read_lines() -> Iterator[str]:
    """The user's entries, until Ctrl-D, or Ctrl-C at an empty prompt."""
    if sys.stdin is None:
        return
    if not sys.stdin.isatty():
        yield from _piped_lines()
        return
    notice("/help lists the commands. Esc then Enter adds a line. Ctrl-D leaves.")
    session: PromptSession[str] = PromptSession(history=_history(), key_bindings=_key_bindings())
    while True:
        try:
            yield session.prompt(">>> ", prompt_continuation="... ")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                return


def _piped_lines() -> Iterator[str]:
    from tokenmill.loaders.files import decode_text

    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield decode_text(line).rstrip("\n")
        except UnicodeError as error:
            raise BadRequestError(f"Line {number} of standard input {error}") from None


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


def _history() -> History:
    path = home() / "chat_history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        notice(f"Input history will not be saved in {path}: {error.strerror}.")
        return InMemoryHistory()
    return FileHistory(path)
