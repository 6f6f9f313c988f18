"""How tokenmill starts and ends its own child processes."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any, Protocol

from tokenmill.system.terminal import wait_for_end_of_input


class Link(Protocol):
    """A connection of `multiprocessing`, whose class differs between systems."""

    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Any: ...
    def poll(self, seconds: float, /) -> bool: ...
    def close(self) -> None: ...


def module_command(module: str) -> list[str]:
    """As `python -m`, but with this process's path, so that the working folder shadows nothing."""
    program = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    safe_path = ["-P"] if sys.version_info >= (3, 11) else []
    return [sys.executable, *safe_path, "-c", program]


def start_apart(module: str, stdin: int = subprocess.PIPE) -> "subprocess.Popen[bytes]":
    """Runs the module where Ctrl-C does not reach it, since its parent may want to go on."""
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        return subprocess.Popen(module_command(module), stdin=stdin, creationflags=flags)
    return subprocess.Popen(module_command(module), stdin=stdin, start_new_session=True)


def start_linked(module: str) -> "tuple[subprocess.Popen[bytes], Link]":
    """As `start_apart`, with a connection whose other end the module gets from `link_to_parent`."""
    from multiprocessing import connection

    ours, theirs = connection.Pipe()
    with theirs:
        if sys.platform == "win32":  # There such a pipe cannot be standard input.
            handle = theirs.fileno()
            os.set_handle_inheritable(handle, True)
            process = subprocess.Popen(
                [*module_command(module), str(handle)],
                stdin=subprocess.PIPE,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
        else:
            process = start_apart(module, theirs.fileno())
    return process, ours


def link_to_parent() -> Link:
    """This process then also ends with its parent, even if its main thread hangs in a driver."""
    from multiprocessing import connection

    threading.Thread(target=_end_with_parent, daemon=True).start()
    if sys.platform == "win32":
        return connection.PipeConnection(int(sys.argv[1]))
    return connection.Connection(0)


def _end_with_parent() -> None:
    if sys.platform == "win32":  # There an orphan keeps the id of its parent.
        wait_for_end_of_input()
    else:
        parent = os.getppid()
        while os.getppid() == parent:
            time.sleep(1)
    os._exit(1)


def unwind_on_sigterm() -> None:
    """Makes SIGTERM raise SystemExit, so that a writer removes its partial files."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def ask_to_end(process: "subprocess.Popen[Any]") -> None:
    """For a child that runs `terminate_at_end_of_input`. Windows has no signal to catch."""
    if sys.platform == "win32":
        assert process.stdin is not None
        with contextlib.suppress(OSError):
            process.stdin.close()
    else:
        process.terminate()


def terminate_at_end_of_input() -> None:
    """Gives this process SIGTERM once its parent has closed its standard input, or has ended."""
    wait_for_end_of_input()
    if sys.platform == "win32":  # There `os.kill` would pass over the handler.
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def shared_memory_folder() -> str | None:
    """Where a file lies in memory alone. None stands for the folder of temporary files."""
    return "/dev/shm" if sys.platform == "linux" and os.path.isdir("/dev/shm") else None
