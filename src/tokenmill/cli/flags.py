"""The arguments that several commands share."""

from typing import Annotated

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A folder, a GGUF file, org/name[@revision][:Q4_K_M] or a URL."
    ),
]
Quantization = Annotated[
    str | None,
    typer.Option(
        "--quantization", "-q", help="q4, q5, q6 or q8. By default, weights run as stored."
    ),
]
CacheType = Annotated[str, typer.Option(help="f16, or q8 for about half the memory.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Device = Annotated[
    str, typer.Option(help="auto, cpu, cuda[:N], rocm, mps, vulkan, metal or torch-cpu.")
]
Threads = Annotated[
    int | None, typer.Option(help="By default, one for each core that the process may use.")
]
System = Annotated[str | None, typer.Option(help="A system prompt.")]
Temperature = Annotated[
    float | None,
    typer.Option(
        min=0, max=1e6, help="0 always takes the likeliest token. By default, the model's."
    ),
]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The most tokens in a reply.")]
SpeculativeMode = Annotated[
    str, typer.Option(help="auto, disable, ngram, small_draft, eagle or medusa.")
]
DraftModel = Annotated[
    str | None, typer.Option(metavar="MODEL", help="A small model, or an EAGLE or Medusa head.")
]
CacheDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="Keep the prefix cache here across restarts.")
]
CacheDirSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The most that it holds. By default, 20GB.")
]
Overrides = Annotated[
    str,
    typer.Option(help="Engine settings in MLC LLM's form, such as 'context_window_size=2048'."),
]
Address = Annotated[
    str | None,
    typer.Option(envvar="RAY_ADDRESS", help="A Ray head's HOST:PORT. By default, a local cluster."),
]
TensorParallel = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Split each layer over so many processes.")
]
PipelineParallel = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Divide the layers among so many stages.")
]
