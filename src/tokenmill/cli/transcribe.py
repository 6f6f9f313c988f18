"""`tokenmill transcribe`"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tokenmill.cli import flags
from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.contracts.errors import BadRequestError, ConfigError

if TYPE_CHECKING:
    from tokenmill.api.sync_audio import Transcriptions

_STANDARD_INPUT = Path("-")
_ENDINGS = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}


def transcribe(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="Audio or video files. - stands for standard input."
        ),
    ],
    *,
    model: Annotated[
        str, typer.Option("--model", "-m", help="The name or path of a Whisper model.")
    ] = "whisper:small",
    language: Annotated[
        str | None, typer.Option(help="The spoken language, such as de. By default, detected.")
    ] = None,
    translate: Annotated[
        bool, typer.Option("--translate", help="Translate the speech into English.")
    ] = False,
    prompt: Annotated[
        str | None, typer.Option(help="Text whose spellings and style the model should follow.")
    ] = None,
    format: Annotated[
        Literal["text", "srt", "vtt", "json"],
        typer.Option("--format", "-f", help="The format of the transcript."),
    ] = "text",
    output_dir: Annotated[
        Path | None,
        typer.Option("--output-dir", "-o", help="Save a file for each recording in this folder."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace existing files in --output-dir.")
    ] = False,
    temperature: Annotated[
        float,
        typer.Option(
            min=0, max=2, help="The sampling temperature. 0 always takes the likeliest token."
        ),
    ] = 0,
    model_options: Annotated[Given, FlagsOf(ModelOptions, "quantization", "device", "threads")],
    overrides: flags.Overrides = "",
) -> None:
    """Transcribe speech in audio or video files.

    \b
    Examples:
      tokenmill transcribe talk.mp3 --quantization q8
      tokenmill transcribe *.m4a --model whisper:turbo --format srt --output-dir subtitles
    """
    for file in files:
        if file != _STANDARD_INPUT and (file.is_dir() or not file.exists()):
            raise ConfigError(f"{file} is not a file.")
        if file != _STANDARD_INPUT and not os.access(file, os.R_OK):
            raise ConfigError(f"You have no permission to read {file}.")
    if output_dir is None and len(files) > 1 and format in ("srt", "vtt"):
        raise ConfigError("Subtitles for several recordings need --output-dir, for one file each.")
    from tokenmill.api.sync_engine import Engine
    from tokenmill.media.audio import require_decoder

    require_decoder()  # Before a model is downloaded.
    targets = _targets(files, output_dir, _ENDINGS[format], force)
    config = EngineConfig(**flags.engine_fields({}, overrides, mode="interactive"))
    options = {"language": language, "prompt": prompt, "temperature": temperature}
    has_failed = False
    with Engine(model, engine_config=config, **model_options) as engine:
        calls = engine.audio.translations if translate else engine.audio.transcriptions
        for file, target in zip(files, targets, strict=True):
            if target is None and len(files) > 1 and format == "text":
                print(f"== {file} ==")
            try:
                _transcribe_one(calls, file, target, format, options, force)
            except BadRequestError as error:
                if error.param != "file":
                    raise
                print(f"error: {file}: {error}", file=sys.stderr)
                has_failed = True
    if has_failed:
        raise typer.Exit(1)


def _targets(files: list[Path], folder: Path | None, ending: str, force: bool) -> list[Path | None]:
    """Each recording's output file. They are checked first, so that a bad path wastes no work."""
    if folder is None:
        return [None] * len(files)
    import tempfile  # It would slow down `--help`.

    sources: dict[Path, Path] = {}
    for file in files:
        target = folder / (("stdin" if file == _STANDARD_INPUT else file.stem) + ending)
        if target in sources:
            raise ConfigError(f"{sources[target]} and {file} would both be saved as {target}.")
        if target.exists() and not force:
            raise ConfigError(f"{target} exists. --force replaces it.")
        sources[target] = file
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return list(sources)


def _transcribe_one(
    calls: "Transcriptions",
    file: Path,
    target: Path | None,
    format: str,
    options: dict[str, Any],
    force: bool,
) -> None:
    from tokenmill.system.progress import progress_bar

    with progress_bar(file.name, 0, "s") as bar:

        def show(done: float, duration: float) -> None:
            bar.total = round(duration)
            bar.update(round(done) - bar.n)

        source = sys.stdin.buffer if file == _STANDARD_INPUT else file
        arguments = {"file": source, "on_progress": show, **options}
        if format == "text" and target is None:
            for chunk in calls.create(stream=True, **arguments):
                if chunk.type == "transcript.text.delta":
                    bar.write(chunk.delta.strip(), sys.stdout)
                    sys.stdout.flush()
            return
        arguments["response_format"] = "verbose_json" if format == "json" else format
        result = calls.create(**arguments)
    text = result if isinstance(result, str) else result.model_dump_json() + "\n"
    if target is None:
        print(text, end="", flush=True)
    else:
        # The file may exist by now, as when two names differ only in case on macOS or Windows.
        with target.open("w" if force else "x", encoding="utf-8") as saved:
            saved.write(text)
        print(f"Saved in {target}", file=sys.stderr)
