"""The arguments that several commands share."""

from typing import Annotated

import typer

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, org/name[@revision] or HF://org/name.")
]
Quantization = Annotated[
    str | None,
    typer.Option("--quantization", "-q", help="q8 or q4. By default, weights run as stored."),
]
Device = Annotated[str, typer.Option(help="auto, cpu or reference.")]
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
