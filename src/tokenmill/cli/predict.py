"""`tokenmill predict`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from tokenmill.cli import flags
from tokenmill.cli.output import notice
from tokenmill.cli.result_file import ResultFile
from tokenmill.contracts.errors import ConfigError, ServerError

if TYPE_CHECKING:
    from tokenmill.client.sync_client import Client

_PORT = 8000
_PROMPTS_AT_ONCE = 8
_DEFAULT_OUTPUT = Path("tokenmill-output.json")


def predict(
    models: Annotated[list[str], Option("--model", "-m", help="A model to ask. May be repeated.")],
    prompts: Annotated[
        list[str] | None, Option("--prompt", "-p", help="A prompt to send. May be repeated.")
    ] = None,
    prompt_file: Annotated[
        Path | None, Option(help="A text file of prompts, divided by --separator lines.")
    ] = None,
    separator: Annotated[str, Option(help="The line between two prompts.")] = "----",
    output_file: Annotated[
        Path | None,
        Option(
            "--output",
            "--output-file",
            "-o",
            help="The JSON file for the results. "
            f"By default, {_DEFAULT_OUTPUT}, with a number added if that file exists.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the output file if it exists.")] = False,
    print_stats: Annotated[
        bool, Option("--print-stats", help="Also print token counts and timings.")
    ] = False,
    url: Annotated[
        str | None, Option(help="The server's URL. By default, this machine at --port.")
    ] = None,
    port: Annotated[
        int | None,
        Option(
            min=1, max=65535, help=f"The port of a server on this machine. By default, {_PORT}."
        ),
    ] = None,
    api_key: Annotated[
        str | None, Option(help="The server's API key. By default, TOKENMILL_API_KEY.")
    ] = None,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = None,
) -> None:
    """Send prompts to the models of a server or a cluster, and save the results.

    \b
    Example:
      tokenmill predict -m small -m large -p "Why is the sky blue?" -o answers.json
    """
    from concurrent.futures import ThreadPoolExecutor

    from tokenmill.client.sync_client import Client

    texts = [*(prompts or ()), *(_read_prompts(prompt_file, separator) if prompt_file else ())]
    if not texts:
        raise ConfigError("Give --prompt or --prompt-file.")
    if url and port is not None:
        notice("--port has no effect beside --url.")
    output = ResultFile(output_file or _DEFAULT_OUTPUT, force, is_default=output_file is None)
    sampling = {"temperature": temperature, "max_tokens": max_tokens}
    pairs = [(prompt, model) for prompt in texts for model in models]
    results: dict[str, list[dict[str, Any]]] = {}
    with Client(url or f"http://127.0.0.1:{port or _PORT}", api_key) as client:
        apps = {model.name: model.app for model in client.status().models}

        def ask(pair: tuple[str, str]) -> dict[str, Any]:
            return _record(client, *pair, apps.get(pair[1], "default"), sampling)

        answered = 0
        pool = ThreadPoolExecutor(_PROMPTS_AT_ONCE)
        try:
            for (prompt, _), record in zip(pairs, pool.map(ask, pairs), strict=True):
                results.setdefault(prompt, []).append(record)
                answered += "result" in record
                _show(prompt, record, print_stats)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            if results:
                output.save(results, has_failures=answered < len(pairs))
    if answered < len(pairs):
        raise Exit(1)


def _read_prompts(path: Path, separator: str) -> list[str]:
    from itertools import groupby

    from tokenmill.workbench.texts import read_corpus

    lines = read_corpus(path).split("\n")
    if separator.strip() not in map(str.strip, lines) and _is_table(path, lines):
        raise ConfigError(
            f"{path} has a prompt in each row, and --prompt-file would take it as one prompt. "
            f"Run it with `tokenmill batch`, or put a line {separator} between the prompts."
        )
    runs = groupby(lines, lambda line: line.strip() == separator.strip())
    texts = ("\n".join(lines).strip() for is_separator, lines in runs if not is_separator)
    return list(filter(None, texts))


def _is_table(path: Path, lines: list[str]) -> bool:
    """Whether it is JSONL or CSV by its name, or has a JSON object in each of several lines."""
    if path.suffix.lower() in (".jsonl", ".ndjson", ".csv", ".tsv"):
        return True
    filled = [line.strip() for line in lines if line.strip()]
    return len(filled) > 1 and all(line.startswith('{"') and line.endswith("}") for line in filled)


def _record(
    client: "Client", prompt: str, model: str, app: str, sampling: dict[str, Any]
) -> dict[str, Any]:
    try:
        (result,) = client.predict(model, prompt, app=app, **sampling)
    except ServerError as error:
        return {"model": model, "error": str(error)}
    stats = result.model_dump(exclude={"generated_text"})
    return {"model": model, "result": result.generated_text, "stats": stats}


def _show(prompt: str, record: dict[str, Any], with_stats: bool) -> None:
    print(f"== {record['model']}: {prompt[:60]!r} ==")
    print(record["result"] if "result" in record else f"error: {record['error']}")
    if with_stats and "stats" in record:
        print(json.dumps(record["stats"]))
    print(flush=True)
