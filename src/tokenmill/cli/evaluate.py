"""`tokenmill eval`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokenmill.cli import flags
from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.config.engine import EngineConfig


def evaluate(
    model: flags.Model,
    text_file: Annotated[
        Path, Argument(metavar="TEXTFILE", help="The plain text on which the model is scored.")
    ],
    against: Annotated[
        str | None,
        Option(metavar="REFERENCE", help="A reference model to compare with. It runs as stored."),
    ] = None,
    quantization: flags.Quantization = None,
    *,
    engine_options: Annotated[Given, FlagsOf(EngineConfig, "kv_cache_dtype")],
    context: Annotated[
        int, Option(min=4, help="The number of tokens in each window of the text.")
    ] = 512,
    windows: Annotated[int | None, Option(min=1, help="Stop after this many windows.")] = None,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a model's perplexity, and its KL divergence from a reference model.

    \b
    Example:
      tokenmill eval smol.gguf --against HuggingFaceTB/SmolLM2-360M-Instruct book.txt
    """
    from dataclasses import asdict, replace

    from tokenmill.backends.select import open_backend
    from tokenmill.loading.cache_format import chosen_cache_format
    from tokenmill.loading.checkpoints import open_model
    from tokenmill.workbench import evaluation
    from tokenmill.workbench.texts import read_corpus

    text, backend = read_corpus(text_file), open_backend(device, threads)
    asked = [(open_model(model, quantization), EngineConfig(**engine_options).kv_cache_dtype)]
    asked += [] if against is None else [(open_model(against), "auto")]
    models = [
        replace(own, plan=own.plan.with_cache_format(chosen_cache_format(cache, own, backend)))
        for own, cache in asked
    ]
    result = evaluation.evaluate(models, text, backend, context, windows)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    print(f"{result.tokens} tokens scored in {result.windows} windows of up to {context}")
    print(f"Perplexity            {result.perplexity:.4f}")
    if against is not None:
        print(f"Reference perplexity  {result.reference_perplexity:.4f}")
        print(f"KL divergence         {result.kl_divergence:.6f} ± {result.kl_standard_error:.6f}")
        print(f"Top-token agreement   {result.top_token_agreement:.2%}")
