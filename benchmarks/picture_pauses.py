"""The longest pause of a stream while the same model encodes a large picture.

The model is SmolVLM's decoder with a tower of SigLIP-400M's size, as in Gemma 3. All of its weights
are random, and the picture is one tile.
"""

import argparse
import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import tables
from benchmarks.pictures import question, smolvlm_folder
from benchmarks.servers import Setup, tokenmill_server
from benchmarks.transcription_pauses import pauses_until
from tokenmill.system.host import thread_budget

_PATCH = 14
_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}


def write_model(folder: Path, side: int, layers: int) -> None:
    for file in smolvlm_folder().glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((folder / "config.json").read_text())
    sizes = {"num_hidden_layers": layers, "patch_size": _PATCH, "image_size": side}
    config["vision_config"] |= _TOWER | sizes
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    noise = (0.02 * torch.randn(max(shape.numel() for shape in shapes.values()))).bfloat16()
    tensors = {name: noise[: shape.numel()].view(shape).clone() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patches-a-side", type=int, default=80, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=27)
    parser.add_argument("--threads", type=int, default=thread_budget().count)
    arguments = parser.parse_args()

    side = arguments.patches_a_side * _PATCH
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), side, arguments.layers)
        setup = Setup(Path(folder), arguments.threads, 2, 4096, is_avx2=False)
        variables = {"TOKENMILL_HOME": f"{folder}/home"}  # The packed weights go with the model.
        with (
            tokenmill_server(
                setup, variables=variables, options=["--quantization", "q8"]
            ) as server,
            httpx.Client(base_url=server.url, timeout=None, trust_env=False) as http,
            ThreadPoolExecutor(1) as pool,
        ):
            body = {"messages": question(0, side, side, detail="low"), "max_tokens": 1}

            def ask() -> float:
                time.sleep(0.5)  # The stream begins meanwhile.
                start = time.monotonic()
                http.post("/v1/chat/completions", json=body).raise_for_status()
                return time.monotonic() - start

            answer = pool.submit(ask)
            pauses = pauses_until(http, folder, answer.done)
            seconds = answer.result()
    tables.header("Patches", "Seconds for the picture", "Chunks sent meanwhile", "Longest pause, s")
    patches = f"{arguments.patches_a_side**2:,}"
    tables.row(patches, f"{seconds:.1f}", len(pauses), f"{max(pauses):.2f}")


if __name__ == "__main__":
    main()
