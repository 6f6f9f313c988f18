"""The entry point. Commands import the engine only when they run, so that help is quick."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from tokenmill.cli.bench import bench
from tokenmill.cli.chat import chat
from tokenmill.cli.convert import compile, convert
from tokenmill.cli.deploy import deploy
from tokenmill.cli.doctor import doctor
from tokenmill.cli.evaluate import evaluate
from tokenmill.cli.manage import logs, status, stop
from tokenmill.cli.models import models
from tokenmill.cli.predict import predict
from tokenmill.cli.rank import rank
from tokenmill.cli.router import RouterCommand, router
from tokenmill.cli.run import run
from tokenmill.cli.serve import serve
from tokenmill.contracts.errors import TokenmillError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from tokenmill import __version__

        print(f"tokenmill {__version__}")
        raise typer.Exit


@app.callback()
def tokenmill(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run language models, fast, on the machine that you have.

    \b
    Examples:
      tokenmill chat HuggingFaceTB/SmolLM2-360M-Instruct --quantization q8
      tokenmill serve model.gguf
      tokenmill serve --help
    """


app.command()(chat)
app.command()(run)
app.command()(serve)
app.command(cls=RouterCommand)(router)
app.command()(deploy)
app.command()(status)
app.command()(logs)
app.command()(stop)
app.command()(predict)
app.command()(rank)
app.command()(doctor)
app.command()(bench)
app.command()(convert)
app.command()(compile)
app.command("eval")(evaluate)
app.add_typer(models, name="models")


def main() -> None:
    if sys.stderr is None:  # It was closed, and `print` would fall back to standard output.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115 - needed until the process ends
    logging.basicConfig(format="tokenmill: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # In a narrow locale, an escape shows more than a crash in the middle of an answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tokenmill")
    except (TokenmillError, OSError) as error:
        sys.exit(f"error: {error}")
