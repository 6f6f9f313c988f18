"""`tokenmill run`"""

import select
import sys
from typing import Annotated

import typer

from tokenmill.cli import flags
from tokenmill.cli.output import explain_length_stop, notice, write_answer
from tokenmill.contracts.errors import BadRequestError

_PIPE_WAIT_SECONDS = 1.0


def run(
    model: flags.Model,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROMPT]",
            help="Without it, or as -, the prompt is standard input. "
            "With it, piped input is added after it.",
        ),
    ] = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.CacheType = "f16",
    kv_cache_dir: flags.CacheDir = None,
    kv_cache_dir_size: flags.CacheDirSize = None,
    speculative_mode: flags.SpeculativeMode = "auto",
    draft_model: flags.DraftModel = None,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    tensor_parallel: flags.TensorParallel = None,
    pipeline_parallel: flags.PipelineParallel = None,
    overrides: flags.Overrides = "",
    system: flags.System = None,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = None,
    stdin: Annotated[
        bool, typer.Option("--stdin", help="Wait for standard input, however late it starts.")
    ] = False,
) -> None:
    """Answer one prompt. Only the answer goes to standard output.

    \b
    Examples:
      tokenmill run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"
      tokenmill run HuggingFaceTB/SmolLM2-360M-Instruct "Summarize:" < notes.txt
    """
    from tokenmill.api.sync_engine import Engine
    from tokenmill.cli.interactive import interactive_config

    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": _gather_prompt(prompt, stdin)})
    config = interactive_config(
        kv_cache_dtype,
        kv_cache_dir,
        kv_cache_dir_size,
        speculative_mode,
        draft_model,
        tensor_parallel,
        pipeline_parallel,
        overrides,
    )
    with Engine(
        model, device, engine_config=config, quantization=quantization, threads=threads
    ) as engine:
        finish_reason = None
        for chunk in engine.chat.completions.create(
            messages=messages,
            stream=True,
            stream_options={"include_usage": True},
            temperature=temperature,
            max_tokens=max_tokens,
        ):
            for choice in chunk.choices:
                write_answer(choice.delta.content)
                finish_reason = choice.finish_reason
        write_answer("\n")
        if finish_reason == "length" and chunk.usage is not None:
            explain_length_stop(chunk.usage.completion_tokens, max_tokens)


def _gather_prompt(argument: str | None, waits: bool) -> str:
    if argument is None or argument == "-":
        if sys.stdin is not None and sys.stdin.isatty():
            print("Type the prompt, then press Ctrl-D.", file=sys.stderr)
        parts = [_read_standard_input()]
    else:
        parts = [argument, _read_standard_input() if waits or _is_redirected() else ""]
    prompt = "\n\n".join(part for part in parts if part.strip())
    if not prompt:
        raise BadRequestError("The prompt is empty. Give it as an argument or on standard input.")
    return prompt


def _is_redirected() -> bool:
    """Whether standard input has text for us. A pipe that a parent just leaves open has none."""
    if sys.stdin is None or sys.stdin.isatty():
        return False
    if select.select([sys.stdin], [], [], _PIPE_WAIT_SECONDS)[0]:
        return True
    notice("Standard input is open but silent, so it is not read. --stdin waits for it.")
    return False


def _read_standard_input() -> str:
    from tokenmill.loaders.files import decode_text

    try:
        text = decode_text(sys.stdin.buffer.read() if sys.stdin is not None else b"")
    except UnicodeDecodeError as error:
        raise BadRequestError(
            f"Standard input is not valid {error.encoding.upper()} at byte {error.start}. "
            "Convert it to UTF-8."
        ) from None
    if "\0" in text:
        raise BadRequestError("Standard input holds NUL bytes. Convert it to UTF-8 text.")
    return text.rstrip("\n")
