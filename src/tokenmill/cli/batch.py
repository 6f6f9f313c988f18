"""`tokenmill batch`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from tokenmill.cli import flags
from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.contracts.errors import ConfigError

# Rows that share a prefix run one after another, so a cache of older ones would only take memory.
_ENGINE_DEFAULTS = {"mode": "server", "prefix_cache_max_num_recycling_seqs": 32}


def batch(
    input_file: Annotated[
        Path,
        Argument(
            metavar="INPUT",
            help="Requests in OpenAI's batch format, or plain prompts in JSONL or CSV.",
        ),
    ],
    *,
    output_file: Annotated[Path, Option("--output", "-o", help="The JSONL file for the results.")],
    model: Annotated[
        str | None,
        Option("--model", "-m", help="The model to run. By default, the model that the rows name."),
    ] = None,
    endpoint: Annotated[
        str | None,
        Option(
            metavar="chat|completions|embeddings",
            help="How plain prompts are run. By default, what the model is made for.",
        ),
    ] = None,
    prompt_field: Annotated[
        str | None,
        Option(help="The column or key that holds the prompt, if it has an unusual name."),
    ] = None,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = None,
    seed: Annotated[
        int,
        Option(
            help="The seed of the job. A row without its own seed gets one that is derived "
            "from this seed and the row's id."
        ),
    ] = 0,
    options: Annotated[
        str,
        Option(metavar="JSON", help="Request options for every row, such as '{\"top_k\": 40}'."),
    ] = "{}",
    force: Annotated[
        bool, Option("--force", help="Discard the results in the output file, and start again.")
    ] = False,
    model_options: Annotated[Given, FlagsOf(ModelOptions)],
    engine_options: flags.InteractiveEngine,
    overrides: flags.Overrides = "",
) -> None:
    """Run a file of requests. After an interruption, the same command resumes the job.

    \b
    Examples:
      tokenmill batch prompts.csv -o answers.jsonl -m HuggingFaceTB/SmolLM2-360M-Instruct
      tokenmill batch openai-batch.jsonl -o results.jsonl
    """
    from tokenmill.api.sync_engine import Engine
    from tokenmill.cli.batch_job import JobOptions, open_job

    shared = _read_options(options)
    for name, value in {"temperature": temperature, "max_tokens": max_tokens}.items():
        if value is not None and shared.setdefault(name, value) != value:
            raise ConfigError(f"{name} is given twice, with different values.")
    job_options = JobOptions(endpoint, shared, seed)
    config = EngineConfig(**flags.engine_fields(engine_options, overrides, **_ENGINE_DEFAULTS))
    with (
        open_job(input_file, output_file, prompt_field, force) as job,
        Engine(job.choose_model(model), engine_config=config, **model_options) as engine,
    ):
        job.run(engine, job_options)
    if job.failures:
        raise Exit(1)


def _read_options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"--options is not valid JSON: {error}.") from None
    if not isinstance(options, dict):
        raise ConfigError("""--options must be a JSON object, such as '{"top_k": 40}'.""")
    return options
