"""Decodes a recording to mono samples at 16 kHz, a few seconds at a time, with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import IO, TYPE_CHECKING

import numpy as np

from tokenmill.contracts.errors import BadRequestError
from tokenmill.ir.arrays import F32

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream
    from av.container import InputContainer

SAMPLE_RATE = 16_000

# FFmpeg also reads playlists and scripts, which name other files and URLs. So it gets only
# containers that hold their own sound, and no protocol by which it could open anything else.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,flac,ogg,matroska,amr,asf,mpeg",
    "protocol_whitelist": "none",
    "max_size": "65536",  # Of a WAV packet. Small ones cost more time in Python than in FFmpeg.
}
# The containers that state their exact length. Others estimate it, or leave it out.
_WITH_EXACT_LENGTH = ("flac", "mov")
# Tags and cut frames at the ends of an MP3 file do not decode, and players pass over them.
_MOST_LOST_SECONDS = 0.5
_LOWEST_RATE = 1000
_BLOCK_SAMPLES = 10 * SAMPLE_RATE


def decode_audio(file: IO[bytes], most_seconds: float | None = None) -> Iterator[F32]:
    """Blocks of the file's first sound track, from its start. Raises whatever is wrong with it."""
    with _opened(file) as container:
        if not container.streams.audio:
            raise BadRequestError.at("file", " has no sound track.")
        stream, samples = container.streams.audio[0], 0
        if stream.codec_context is None:
            raise BadRequestError.at("file", " has sound in a codec that cannot be decoded.")
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        for block in _resampled(_frames(container, stream)):
            samples += len(block)
            _check_length(samples / SAMPLE_RATE, most_seconds)
            if not np.abs(block).max() < 1e6:
                raise _damaged("it has samples that are not finite, or far out of range")
            yield block
        is_exact = container.format.name.partition(",")[0] in _WITH_EXACT_LENGTH
        if is_exact and (seconds := samples / SAMPLE_RATE) < stated - _MOST_LOST_SECONDS:
            raise _damaged(f"it ends after {seconds:.1f} of its {stated:.1f} seconds")


def check_audio_length(file: IO[bytes], most_seconds: float) -> None:
    """Refuses a recording that is too long by its packets' times, without decoding any."""
    with _opened(file) as container:
        for stream in container.streams.audio[:1]:
            if container.duration:
                _check_length(container.duration / 1e6, most_seconds)
                return
            ticks = 0  # A browser's recorder writes no duration.
            most_ticks = int(most_seconds / (stream.time_base or 1))
            for packet in container.demux(stream):
                if (ticks := ticks + (packet.duration or 0)) > most_ticks:
                    raise _too_long(most_seconds)


@contextmanager
def _opened(file: IO[bytes]) -> Iterator["InputContainer"]:
    try:
        import av
    except ImportError:
        problem = "Decoding audio needs PyAV. Run: pip install 'tokenmill[audio]'"
        raise BadRequestError(problem, "file") from None
    file.seek(0)
    if not file.read(1):
        raise BadRequestError.at("file", " is empty.")
    file.seek(0)
    try:
        container = av.open(
            _Unnamed(file), "r", container_options=dict(_OPTIONS), metadata_errors="replace"
        )
    except av.FFmpegError:
        problem = " is not audio in WAV, MP3, M4A, FLAC, Ogg or WebM, or its header is damaged."
        raise BadRequestError.at("file", problem) from None
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise _damaged(str(error.strerror).lower()) from None


class _Unnamed:
    """A file without its name, so that its content alone decides how it is read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.read, self.tell = file.read, file.tell

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # A damaged header may name any offset.
            return -1


def _frames(container: "InputContainer", stream: "AudioStream") -> Iterator["AudioFrame"]:
    from av import InvalidDataError

    lost_seconds = 0.0
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except InvalidDataError:
            lost_seconds += float((packet.duration or 0) * packet.time_base) or 0.02
            if lost_seconds > _MOST_LOST_SECONDS:
                seconds = float((packet.pts or 0) * packet.time_base)
                raise _damaged(f"its sound cannot be decoded near {seconds:.1f} s") from None


def _resampled(frames: Iterator["AudioFrame"]) -> Iterator[F32]:
    """The mean of the channels. Files that were joined may change their form on the way."""
    from av import AudioResampler

    def form(frame: "AudioFrame") -> tuple[int, str, str]:
        return frame.sample_rate, frame.format.name, frame.layout.name

    def mono(blocks: list["AudioFrame"]) -> Iterator[F32]:
        for block in blocks:
            channels = block.to_ndarray().reshape(block.samples, -1).T
            yield np.ascontiguousarray(channels).mean(axis=0, dtype=np.float32)

    for (rate, _, _), run in groupby(frames, form):
        if rate < _LOWEST_RATE:
            raise _damaged(f"it has only {rate} samples a second")
        resampler = AudioResampler("flt", rate=SAMPLE_RATE, frame_size=_BLOCK_SAMPLES)
        for frame in run:
            frame.pts = None
            yield from mono(resampler.resample(frame))
        yield from mono(resampler.resample(None))


def _check_length(seconds: float, most_seconds: float | None) -> None:
    if most_seconds is not None and seconds > most_seconds:
        raise _too_long(most_seconds)


def _too_long(most_seconds: float) -> BadRequestError:
    problem = (
        f" is longer than the limit of {most_seconds / 60:g} minutes. "
        "Send it in parts, or use `tokenmill transcribe`, which has no limit."
    )
    return BadRequestError.at("file", problem)


def _damaged(cause: str) -> BadRequestError:
    return BadRequestError.at("file", f" is damaged: {cause}.")
