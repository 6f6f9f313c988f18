"""The longest pause of a chat model's stream while the same server transcribes a recording."""

import argparse
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx

from benchmarks import tables
from benchmarks.machine import MODEL
from benchmarks.recordings import as_wav, story


def wait_for(http: httpx.Client, server: subprocess.Popen) -> None:
    while server.poll() is None:
        try:
            http.get("/health").raise_for_status()
            return
        except httpx.HTTPError:
            time.sleep(0.2)
    sys.exit("The server has ended.")


def pauses_until(http: httpx.Client, model: str, has_ended) -> list[float]:
    """The times between the chunks of one stream after another."""
    body = {"model": model, "prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "seed": 0}
    pauses: list[float] = []
    while not has_ended():
        times = []
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data"):
                    times.append(time.monotonic())
                if has_ended():
                    break
        pauses += [later - earlier for earlier, later in pairwise(times)]
    return pauses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat-model", default=MODEL)
    parser.add_argument("--speech-model", default="openai/whisper-small")
    parser.add_argument("--seconds", type=int, default=60)
    arguments = parser.parse_args()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    chat, speech = arguments.chat_model, arguments.speech_model
    command = [sys.executable, "-m", "tokenmill", "serve", chat, speech, "--quantization", "q8"]
    with (
        subprocess.Popen([*command, "--port", port]) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(1) as pool,
    ):

        def transcribe(seconds: int) -> None:
            form = {"files": {"file": as_wav(story(seconds)[1])}, "data": {"model": speech}}
            http.post("/v1/audio/transcriptions", **form).raise_for_status()

        try:
            wait_for(http, server)
            transcribe(1)  # These two load the models.
            http.post("/v1/completions", json={"model": chat, "prompt": "A", "max_tokens": 1})
            start = time.monotonic()
            transcription = pool.submit(transcribe, arguments.seconds)
            pauses = pauses_until(http, chat, transcription.done)
            transcription.result()
            seconds = time.monotonic() - start
        finally:
            server.terminate()
    tables.header(
        "Seconds of speech", "Seconds to transcribe", "Chunks sent meanwhile", "Longest pause, s"
    )
    tables.row(arguments.seconds, f"{seconds:.1f}", len(pauses), f"{max(pauses):.2f}")


if __name__ == "__main__":
    main()
