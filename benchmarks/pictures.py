"""SmolVLM's time to the first token on one picture, beside llama.cpp's server on the same files."""

import argparse
import base64
import io
import time
from pathlib import Path

import httpx
import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

from benchmarks import llama_cpp, tables
from benchmarks.machine import processor
from benchmarks.servers import Server, Setup, llama_server, tokenmill_server
from benchmarks.tables import spread
from tokenmill.system.host import thread_budget

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TOKENS_A_TILE = 64


def smolvlm_folder() -> Path:
    return Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def question(seed: int, width: int, height: int, **details: str) -> list[dict]:
    """About a new JPEG file with smooth shapes, which no cache has seen."""
    colours = np.random.default_rng(seed).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((width, height)).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    picture = {"type": "image_url", "image_url": {"url": url, **details}}
    return [{"role": "user", "content": [picture, {"type": "text", "text": "What is this?"}]}]


def first_token(server: Server, messages: list[dict]) -> tuple[float, int]:
    """The seconds of a reply of one token, and the tiles in its prompt."""
    body = {"messages": messages, "max_tokens": 1, "temperature": 0}
    start = time.perf_counter()
    reply = httpx.post(
        f"{server.url}/v1/chat/completions", json=body, timeout=None, trust_env=False
    )
    seconds, usage = time.perf_counter() - start, reply.raise_for_status().json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] < _TOKENS_A_TILE, usage
    return seconds, usage["prompt_tokens"] // _TOKENS_A_TILE


def compare(quantization: str, size: tuple[int, int], threads: int, rounds: int) -> None:
    folder = smolvlm_folder()
    projector = llama_cpp.make_projector(folder, quantization)
    setup = Setup(llama_cpp.make_gguf(folder, quantization), threads, 1, 4096, is_avx2=False)
    times: dict[str, list[float]] = {"tokenmill": [], "llama.cpp": []}
    tiles = set()
    with (
        tokenmill_server(setup, options=["--mmproj", projector]) as ours,
        llama_server(setup, "on", ["--mmproj", projector]) as theirs,
    ):
        for seed in range(rounds):
            for own, server in zip(times.values(), (ours, theirs), strict=True):
                seconds, count = first_token(server, question(seed, *size))
                own.append(seconds)
                tiles.add(count)
    assert len(tiles) == 1, f"The engines cut the picture differently: {tiles}"
    leads = tables.ratios(times["llama.cpp"], times["tokenmill"])
    figures = [spread(own, 2) for own in (*times.values(), leads)]
    tables.row(quantization, tiles.pop(), *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantizations", nargs="+", default=["F16", "Q8_0"])
    parser.add_argument("--size", type=int, nargs=2, default=[1600, 400], metavar=("W", "H"))
    parser.add_argument("--threads", type=int, default=thread_budget().count)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    llama_cpp.forget_build_from_another_processor(processor())
    tables.peer("llama.cpp", llama_cpp.DESCRIPTION)
    tables.header("Files", "Tiles", "tokenmill, seconds", "llama.cpp", "Ratio")
    for quantization in arguments.quantizations:
        compare(quantization, tuple(arguments.size), arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
