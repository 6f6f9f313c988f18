"""Recordings in the containers that people use, written by FFmpeg."""

import io

import av
import numpy as np

from benchmarks.recordings import RATE
from tokenmill.media.audio import decode_audio

ENGLISH = "The old teacher opened the kitchen window early in the morning."
GERMAN = (
    "Guten Morgen, meine Damen und Herren. Ich komme aus Deutschland, und ich spreche nicht viel."
)


def encoded(samples, container, codec, rate=RATE, layout="mono", **options):
    """`samples` are of 16 bits at `RATE`."""
    content = io.BytesIO()
    with av.open(content, "w", container, options=options) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return content.getvalue()


def decoded(content, most_seconds=None):
    return np.concatenate(list(decode_audio(io.BytesIO(content), most_seconds)))
