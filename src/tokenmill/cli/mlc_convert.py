"""MLC LLM's `convert_weight` and `gen_config`, which both convert a model into DIR/model.gguf."""

import filecmp
import logging
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokenmill.cli.convert import report_written, write_converted
from tokenmill.contracts.errors import ConfigError

logger = logging.getLogger(__name__)

_FILE = "model.gguf"
_Config = Annotated[str, Argument(metavar="MODEL", help="A model, or its config.json.")]
_Quantization = Annotated[
    str,
    Option(
        "--quantization", "-q", help="A quantization scheme of MLC LLM, such as q4f16_1 or q0f16."
    ),
]
_Output = Annotated[
    Path, Option("--output", "-o", help="The folder in which model.gguf is written.")
]
_Detected = Annotated[
    str, Option(help="It has no effect, since it is detected from the model's files.")
]
_Size = Annotated[
    int | None, Option(help="It is not stored in the file. Set it when you run the model.")
]


def convert_weight(
    config: _Config,
    quantization: _Quantization,
    output: _Output,
    source: Annotated[
        str, Option(help="The weights, which must be in the same folder as the config.")
    ] = "auto",
    lora_adapter: Annotated[str | None, Option(help="A PEFT adapter to merge.")] = None,
    model_type: _Detected = "auto",
    source_format: _Detected = "auto",
    device: Annotated[
        str, Option(help="It has no effect, since conversion always runs on the CPU.")
    ] = "auto",
    force: Annotated[bool, Option("--force", help="Replace model.gguf if it exists.")] = False,
) -> None:
    """Convert a model to GGUF, with the arguments of MLC LLM's convert_weight.

    \b
    Example:
      tokenmill convert_weight ./SmolLM2-360M-Instruct --quantization q4f16_1 -o dist/smol
    """
    model, path = _model_of(config), _file_in(output)
    if source != "auto" and Path(model).resolve() not in _with_parent(Path(source).resolve()):
        raise ConfigError(f"--source must lie in {model}. Put config.json beside the weights.")
    if force or not path.exists():
        write_converted(model, quantization, path, adapter=lora_adapter)
        report_written(path)
        return
    # gen_config may have run first. Only converting again shows whether it was for this model.
    with tempfile.TemporaryDirectory(prefix=".tokenmill-partial-", dir=output) as folder:
        write_converted(model, quantization, again := Path(folder, _FILE), adapter=lora_adapter)
        if not filecmp.cmp(again, path, shallow=False):
            raise ConfigError(f"{path} holds another model or quantization. --force replaces it.")
    print(f"{path} holds this model already.")


def gen_config(
    config: _Config,
    quantization: _Quantization,
    output: _Output,
    conv_template: Annotated[
        str | None, Option(help="It has no effect, since the model's own template is stored.")
    ] = None,
    model_type: _Detected = "auto",
    context_window_size: _Size = None,
    sliding_window_size: _Size = None,
    attention_sink_size: _Size = None,
    prefill_chunk_size: _Size = None,
    tensor_parallel_shards: _Size = None,
    pipeline_parallel_stages: _Size = None,
    max_batch_size: _Size = None,
) -> None:
    """Accept MLC LLM's gen_config, and convert the model unless convert_weight has done so.

    \b
    Example:
      tokenmill gen_config ./SmolLM2-360M-Instruct --quantization q4f16_1 -o dist/smol
    """
    path = _file_in(output)
    if path.exists():
        print(f"Nothing to do: {path} already holds the config, tokenizer and chat template.")
    else:
        write_converted(_model_of(config), quantization, path)
        report_written(path)
    if conv_template is not None:
        logger.warning(
            "--conv-template has no effect: the file has the model's own chat template. "
            "--chat-template replaces that when the model runs."
        )
    sizes = {
        "context_window_size": context_window_size,
        "sliding_window_size": sliding_window_size,
        "attention_sink_size": attention_sink_size,
        "prefill_chunk_size": prefill_chunk_size,
        "tensor_parallel_shards": tensor_parallel_shards,
        "pipeline_parallel_stages": pipeline_parallel_stages,
        "max_num_sequence": max_batch_size,
    }
    if given := ";".join(f"{name}={size}" for name, size in sizes.items() if (size or 0) > 0):
        logger.warning("The file stores no sizes. Run it with --overrides '%s'.", given)


def _model_of(config: str) -> str:
    return str(Path(config).parent) if Path(config).name == "config.json" else config


def _with_parent(path: Path) -> tuple[Path, Path]:
    return path, path.parent


def _file_in(output: Path) -> Path:
    if output.exists() and not output.is_dir():
        raise ConfigError(f"{output} is a file. Name a folder, or use tokenmill convert.")
    if (output / "config.json").exists() or (output / "mlc-chat-config.json").exists():
        raise ConfigError(f"{output} holds a model, which would load in place of the new file.")
    return output / _FILE
