"""How tokenmill starts its own child processes."""

import sys


def module_command(module: str) -> list[str]:
    """As `python -m`, but with this process's path, so that the working folder shadows nothing."""
    program = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    safe_path = ["-P"] if sys.version_info >= (3, 11) else []
    return [sys.executable, *safe_path, "-c", program]
