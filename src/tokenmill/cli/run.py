"""`tokenmill run`"""

import sys
from typing import Annotated, Any

import typer

from tokenmill.cli import flags
from tokenmill.cli.attachments import fields_named, image_part, response_format
from tokenmill.cli.chat_model import NoServer, open_chat_model
from tokenmill.cli.output import explain_length_stop, notice, write_answer
from tokenmill.contracts.errors import BadRequestError, GenerationError
from tokenmill.system import terminal

_NOTICE_AFTER_SECONDS = 1.0


def run(
    model: flags.Model,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROMPT]",
            help="The prompt. Piped input is appended to it, and - stands for standard input. "
            "By default, standard input.",
        ),
    ] = None,
    *,
    model_options: flags.LocalModel,
    engine_options: flags.InteractiveEngine,
    overrides: flags.Overrides = "",
    system: flags.System = None,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = None,
    seed: flags.Seed = None,
    reasoning_effort: flags.Effort = None,
    schema: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|JSON",
            help="A JSON Schema that the answer must match, as a file or as text.",
        ),
    ] = None,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="FILE", help="A picture for the prompt. May be repeated."),
    ] = None,
    no_server: NoServer = False,
    stdin: Annotated[
        bool,
        typer.Option(
            "--stdin", help="Append standard input to the prompt even if it is a terminal."
        ),
    ] = False,
) -> None:
    """Answer one prompt. Only the answer goes to standard output.

    \b
    Examples:
      tokenmill run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"
      tokenmill run HuggingFaceTB/SmolLM2-360M-Instruct "Summarize:" < notes.txt
      tokenmill run HuggingFaceTB/SmolVLM-256M-Instruct "What is this?" --image photo.jpg
    """
    options = {
        "temperature": temperature,
        "max_tokens": max_tokens,
        "seed": seed,
        "reasoning_effort": reasoning_effort,
        "response_format": None if schema is None else response_format(schema),
    }
    paths = images or []
    messages = [{"role": "system", "content": system}] if system is not None else []
    names = {f"messages[{len(messages)}].content[{i}]": path for i, path in enumerate(paths)}
    messages.append(_user_message(prompt, stdin, paths))
    with (
        open_chat_model(model, model_options, engine_options, overrides, no_server) as opened,
        fields_named(names | {"response_format": "--schema"}),
        opened.reply(messages, **options) as chunks,
    ):
        finish_reason = None
        for chunk in chunks:
            for choice in chunk["choices"]:
                write_answer(choice["delta"]["content"])
                finish_reason = choice["finish_reason"]
        write_answer("\n")
        if finish_reason == "length":
            explain_length_stop(chunk["usage"]["completion_tokens"], max_tokens)
            if schema is not None:
                raise GenerationError("The answer is incomplete, so it does not fit the schema.")


def _user_message(prompt: str | None, reads_terminal: bool, paths: list[str]) -> dict[str, Any]:
    """Pictures need no text, since a model that only describes them reads none."""
    parts = [image_part(path) for path in paths]
    text = _gather_prompt("" if parts and prompt is None else prompt, reads_terminal)
    if not text and not parts:
        raise BadRequestError("The prompt is empty. Give it as an argument or on standard input.")
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _gather_prompt(argument: str | None, reads_terminal: bool) -> str:
    if argument is None or argument == "-":
        parts = [_read_standard_input()]
    elif sys.stdin is not None and (reads_terminal or not sys.stdin.isatty()):
        parts = [argument, _read_standard_input()]
    else:
        parts = [argument]
    return "\n\n".join(part for part in parts if part.strip())


def _read_standard_input() -> str:
    from tokenmill.loaders.files import decode_text

    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        print(
            f"Type the prompt, then press {terminal.END_OF_INPUT}. "
            "For a conversation, use `tokenmill chat` instead.",
            file=sys.stderr,
        )
    elif not terminal.input_comes_within(_NOTICE_AFTER_SECONDS):
        notice(
            f"Waiting for standard input to end. Run with < {terminal.NO_INPUT} if there is none."
        )
    try:
        return decode_text(sys.stdin.buffer.read()).rstrip("\n")
    except UnicodeError as error:
        raise BadRequestError(f"Standard input {error}") from None
