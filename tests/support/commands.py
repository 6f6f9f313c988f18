"""The command line, within this process."""

import contextlib
import io

import typer

from tokenmill.cli import main


def tokenmill(*arguments):
    """Returns standard output. Errors are raised."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        typer.main.get_command(main.create_app(arguments))(
            list(map(str, arguments)), standalone_mode=False
        )
    return output.getvalue()
