"""Whisper's speed and word errors beside faster-whisper and whisper.cpp, in interleaved runs.

All get the same WAV file, threads and 8-bit weights, and are told the language. They decode
greedily and with timestamps, without earlier text and without retries. Loading is not timed.
A further row has tokenmill with the weights as they are stored.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp, tables
from benchmarks.recordings import as_wav, story, word_errors
from benchmarks.tables import spread
from benchmarks.whisper_cpp_file import write_whisper_cpp
from tokenmill import Engine, EngineConfig
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.loaders.sources.locate import locate
from tokenmill.media.audio import SAMPLE_RATE, decode_audio

Transcribe = Callable[[Path], tuple[str, float]]
"""Gives a recording's text, and the seconds that it took."""

_CONVERT = """
import sys
packages, folder, output = sys.argv[1:]
sys.path.append(packages)
from ctranslate2.converters import TransformersConverter
TransformersConverter(folder, copy_files=["tokenizer.json"]).convert(output, quantization="int8")
"""


def timed(transcribe: Callable[[Path], str], clock: Callable[[], float]) -> Transcribe:
    def run(recording: Path) -> tuple[str, float]:
        start = clock()
        return transcribe(recording), clock() - start

    return run


def tokenmill(folder: Path, threads: int, quantization: str | None) -> Callable[[Path], str]:
    config = EngineConfig(verbose=False, prefix_cache_mode="disable")  # Rounds repeat a recording.
    engine = Engine(folder, "cpu", quantization=quantization, threads=threads, engine_config=config)
    return lambda file: engine.audio.transcriptions.create(file=file, language="en").text


def faster_whisper(packages: str, folder: Path, threads: int, work: Path) -> Callable[[Path], str]:
    converted = str(work / "ctranslate2")
    subprocess.run([sys.executable, "-c", _CONVERT, packages, folder, converted], check=True)
    sys.path.append(packages)
    from faster_whisper import WhisperModel, __version__

    tables.peer("faster-whisper", __version__)
    model = WhisperModel(converted, "cpu", compute_type="int8", cpu_threads=threads)
    options = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

    def transcribe(recording: Path) -> str:
        segments, _ = model.transcribe(str(recording), "en", **options)
        return "".join(segment.text for segment in segments)

    return transcribe


def whisper_cpp(program: str, folder: Path, threads: int, work: Path, by_cpu: bool) -> Transcribe:
    tables.peer("whisper.cpp", llama_cpp.run(program, "--version").split()[-1])
    write_whisper_cpp(folder, "q8", model := work / "whisper.bin")
    options = f"-t {threads} -l en -bs 1 -bo 1 -nf -mc 0 -ng".split()

    def transcribe(recording: Path) -> tuple[str, float]:
        before = os.times()
        command = [program, "-m", model, "-f", recording, *options]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        load, total = (
            float(re.search(rf"{name} time = +([\d.]+) ms", result.stderr)[1]) / 1000
            for name in ("load", "total")
        )
        seconds = os.times().children_user - before.children_user if by_cpu else total - load
        return re.sub(r"\[.*?\]", "", result.stdout), seconds

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--seconds", type=int, default=110)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=CpuBackend().threads)
    parser.add_argument("--faster-whisper", help="Where `pip install --target` has put it.")
    parser.add_argument("--whisper-cli", help="whisper.cpp's program.")
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine.")
    arguments = parser.parse_args()

    threads, clock = arguments.threads, time.process_time if arguments.cpu_time else time.monotonic
    folder = locate(arguments.model)
    text, samples = story(arguments.seconds)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (recording := work / "story.wav").write_bytes(as_wav(samples))
        with recording.open("rb") as file:  # So that no side's resampling changes its errors.
            samples = np.concatenate(list(decode_audio(file)))
        recording.write_bytes(as_wav(32767 * samples.clip(-1, 1), SAMPLE_RATE))
        sides = {
            "tokenmill": timed(tokenmill(folder, threads, "q8"), clock),
            "tokenmill, unquantized": timed(tokenmill(folder, threads, None), clock),
        }
        if packages := arguments.faster_whisper:
            sides["faster-whisper"] = timed(faster_whisper(packages, folder, threads, work), clock)
        if program := arguments.whisper_cli:
            sides["whisper.cpp"] = whisper_cpp(program, folder, threads, work, arguments.cpu_time)
        rounds = [
            {side: transcribe(recording) for side, transcribe in sides.items()}
            for _ in range(arguments.rounds)
        ]

    duration = len(samples) / SAMPLE_RATE
    speeds = {side: [duration / one[side][1] for one in rounds] for side in sides}
    ours, _, *peers = speeds
    best = max(peers, key=lambda side: statistics.median(speeds[side]), default=None)
    tables.note(f"The recording has {duration:.0f} seconds and {len(text.split())} words.")
    tables.header("Engine", "Times real time", "tokenmill's speed over it", "Word errors")
    for side, own in speeds.items():
        leads, headline = tables.ratios(speeds[ours], own), None
        if side == best:
            work = f"Transcribing with {Path(arguments.model).name}, times real time"
            headline = tables.headline(work, speeds[ours], side, own, statistics.median(leads), "")
        lead = "" if side == ours else spread(leads, 2)
        errors = word_errors(text, rounds[-1][side][0])
        tables.row(side, spread(own, 1), lead, errors, headline=headline)


if __name__ == "__main__":
    main()
