"""`tokenmill serve`"""

import gc
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokenmill.cli import flags
from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions, RegistryOptions
from tokenmill.server.settings import ServerSettings


def serve(
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL]...",
            help="Models, model files, or one folder of GGUF files. By default, the whole library.",
        ),
    ] = None,
    *,
    server_options: Annotated[Given, FlagsOf(ServerSettings)],
    registry_options: Annotated[Given, FlagsOf(RegistryOptions)],
    served_model_name: Annotated[
        str | None,
        Option(help="The name by which requests call the model. By default, MODEL as typed."),
    ] = None,
    model_options: Annotated[Given, FlagsOf(ModelOptions)],
    engine_options: Annotated[Given, FlagsOf(EngineConfig)],
    overrides: flags.Overrides = "",
    kv_transfer_address: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Receive KV cache from a prefill server at this address, and serve the "
            "/microserving routes.",
        ),
    ] = None,
    prefill_url: Annotated[
        str | None,
        Option(metavar="URL", help="Send long prompts to the prefill server at this URL."),
    ] = None,
    min_prompt_tokens: flags.MinPromptTokens = None,
    models_with_libraries: Annotated[
        list[str] | None,
        Option("--additional-models", hidden=True, help="MLC LLM's form of --draft-model."),
    ] = None,
) -> None:
    """Serve models behind the APIs of OpenAI, Anthropic and Ollama, with a web page.

    \b
    Examples:
      tokenmill serve
      tokenmill serve HuggingFaceTB/SmolLM2-360M-Instruct --quantization q8
      tokenmill serve models.yaml --memory-budget 8GB
    """
    from tokenmill.loaders.digest import start_digest

    if models and len(models) == 1 and models[0].endswith(".gguf"):
        start_digest(Path(models[0]))  # It runs beside the imports, which take a second.

    gc.disable()  # The imports leave no garbage, and collections would take a tenth of their time.
    from tokenmill.cli.served_models import served_models, transfer_settings
    from tokenmill.server import runner

    gc.freeze()
    gc.enable()

    settings = ServerSettings(**server_options)
    settings.transfer = transfer_settings(
        kv_transfer_address, prefill_url, min_prompt_tokens, settings.peer_key
    )
    for entry in models_with_libraries or ():
        engine_options.setdefault("additional_models", []).append(entry.split(","))
    entry_fields = model_options | {"engine": flags.engine_fields(engine_options, overrides)}
    if served_model_name is not None:
        entry_fields["name"] = served_model_name
    logging.getLogger("tokenmill.server").setLevel(logging.INFO)
    served = served_models(models or (), entry_fields, registry_options, settings)
    runner.serve(served, settings, serves_commands=True)
