"""The entry point. Commands import the engine only when they run, so that help is quick."""

import gc
import sys
from collections.abc import Callable, Container
from typing import Annotated

import typer

from tokenmill.cli.batch import batch
from tokenmill.cli.bench import bench
from tokenmill.cli.chat import chat
from tokenmill.cli.convert import convert
from tokenmill.cli.deploy import deploy
from tokenmill.cli.doctor import doctor
from tokenmill.cli.evaluate import evaluate
from tokenmill.cli.library import copy, create, list_models, pull, remove
from tokenmill.cli.manage import logs, status, stop
from tokenmill.cli.mlc_convert import convert_weight, gen_config
from tokenmill.cli.models import models
from tokenmill.cli.option_flags import with_option_flags
from tokenmill.cli.package import package
from tokenmill.cli.predict import predict
from tokenmill.cli.ps import ps
from tokenmill.cli.rank import rank
from tokenmill.cli.router import RouterCommand, router
from tokenmill.cli.run import run
from tokenmill.cli.serve import serve
from tokenmill.cli.show import show
from tokenmill.cli.transcribe import transcribe
from tokenmill.contracts.errors import TokenmillError
from tokenmill.system.logs import log_to_stderr
from tokenmill.system.out_of_memory import plain_message
from tokenmill.system.terminal import prepare_output

_OBJECTS_A_COLLECTION = 100_000
_COMMANDS: dict[str, Callable[..., None]] = {
    "chat": chat,
    "run": run,
    "batch": batch,
    "transcribe": transcribe,
    "serve": serve,
    "pull": pull,
    "list": list_models,
    "show": show,
    "create": create,
    "cp": copy,
    "rm": remove,
    "router": router,
    "deploy": deploy,
    "ps": ps,
    "status": status,
    "logs": logs,
    "stop": stop,
    "predict": predict,
    "rank": rank,
    "doctor": doctor,
    "bench": bench,
    "convert": convert,
    "convert_weight": convert_weight,
    "gen_config": gen_config,
    "package": package,
    "eval": evaluate,
}


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from tokenmill import __version__

        print(f"tokenmill {__version__}")
        raise typer.Exit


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


def create_app(wanted: Container[str] = _COMMANDS) -> typer.Typer:
    """Commands that are not `wanted` are only listed, since building flags slows every start."""
    app = typer.Typer(
        callback=tokenmill,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in _COMMANDS.items():
        add = app.command(
            name, help=command.__doc__, cls=RouterCommand if command is router else None
        )
        add(with_option_flags(command) if name in wanted else lambda: None)
    if "ls" in wanted:  # Ollama's other name for `list`.
        app.command("ls", hidden=True)(list_models)
    app.add_typer(models, name="models")
    return app


def main() -> None:
    # Imports and vocabularies make many objects and no garbage, so frequent collections are waste.
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    prepare_output()
    log_to_stderr()
    try:
        # A shell asks for completions without arguments, and needs every command.
        create_app(sys.argv[1:] or _COMMANDS)(prog_name="tokenmill")
    except Exception as error:
        if (message := plain_message(error, TokenmillError, OSError)) is None:
            raise
        sys.exit(f"error: {message}")
