"""The arguments that several commands share."""

from typing import Annotated, Any

import typer

from tokenmill.cli.option_flags import FlagsOf, Given, flag_of
from tokenmill.config.engine import EngineConfig, check_together
from tokenmill.config.models import ModelOptions
from tokenmill.config.option import options_of
from tokenmill.contracts.errors import ConfigError
from tokenmill.contracts.reply_form import ReasoningEffort
from tokenmill.system import variables

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A name in the library, a folder, a GGUF file, a Hub name "
        "(org/name[@revision][:Q4_K_M]) or a URL.",
    ),
]
Quantization = Annotated[str | None, flag_of(options_of(ModelOptions)["quantization"])]
Threads = Annotated[int | None, flag_of(options_of(ModelOptions)["threads"])]
Device = Annotated[str, flag_of(options_of(ModelOptions)["device"])]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Address = Annotated[
    str | None,
    typer.Option(
        envvar=variables.RAY_ADDRESS.name,
        help="The HOST:PORT of a Ray cluster's head node. By default, the local cluster.",
    ),
]
MinPromptTokens = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Send a prompt to the prefill server only if it has at least this many "
        "uncached tokens. By default, 512.",
    ),
]

System = Annotated[str | None, typer.Option(help="The system prompt. By default, the model's.")]
Temperature = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1e6,
        help="The sampling temperature. 0 always takes the likeliest token. By default, "
        "the model's.",
    ),
]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The most tokens in a reply.")]
Seed = Annotated[
    int | None, typer.Option(help="The random seed. The same prompt and seed give the same reply.")
]
Effort = Annotated[
    ReasoningEffort | None,
    typer.Option(
        "--reasoning-effort",
        help="How much a reasoning model thinks. By default, the model's setting.",
    ),
]

LocalModel = Annotated[
    Given,
    FlagsOf(
        ModelOptions, "quantization", "device", "threads", "chat_template", "adapter", "mmproj"
    ),
]
InteractiveEngine = Annotated[
    Given,
    FlagsOf(
        EngineConfig,
        *("max_single_sequence_length", "max_image_tokens"),
        *("kv_cache_dtype", "kv_cache_dir", "kv_cache_dir_size"),
        *("speculative_mode", "additional_models"),
        *("tensor_parallel_shards", "pipeline_parallel_stages"),
        *("gpu_layers", "cpu_moe_layers", "cpu_moe"),
    ),
]
Overrides = Annotated[
    str,
    typer.Option(
        help="Set any engine options, as in 'max_num_sequence=8;context_window_size=2048'."
    ),
]


def engine_fields(flags: Given, overrides: str, **defaults: Any) -> Given:
    """The fields of an EngineConfig from its flags and `--overrides`, over a command's defaults."""
    from tokenmill.api.mlc.overrides import read_overrides

    fields, keys = dict(flags), {}
    for key, name, value in read_overrides(overrides):
        if fields.setdefault(name, value) != value:
            raise ConfigError(f"{key} is given twice, with different values.")
        keys[name] = key
    fields = defaults | fields
    options = options_of(EngineConfig)
    check_together(EngineConfig(**fields), lambda name: keys.get(name) or options[name].flag)
    return fields
