"""Decodes a recording to mono samples at 16 kHz, a few seconds at a time, with PyAV."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import IO, TYPE_CHECKING

import numpy as np

from tokenmill.contracts.errors import BadRequestError
from tokenmill.ir.arrays import F32
from tokenmill.media.audio_damage import checked_frames, damaged
from tokenmill.system import hardware

if TYPE_CHECKING:
    from av import AudioFrame, AudioResampler
    from av.container import InputContainer

SAMPLE_RATE = 16_000

# FFmpeg also reads playlists and scripts, which name other files and URLs. So it gets only
# containers that hold their own sound, and no protocol by which it could open anything else.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,flac,ogg,matroska,amr,asf,mpeg",
    "protocol_whitelist": "none",
    "max_size": "65536",  # Of a WAV packet. Small ones cost more time in Python than in FFmpeg.
}
# FFmpeg may guess their length from the first frames' bit rate, and be several times too high.
_WITH_GUESSED_LENGTH = ("mp3", "aac")
# The resampler's filter grows with the rate, to gigabytes for a damaged header.
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
_LEAST_CORRELATION = -0.5
_BLOCK_SAMPLES = 10 * SAMPLE_RATE


def decode_audio(file: IO[bytes], most_seconds: float | None = None) -> Iterator[F32]:
    """Blocks of the file's first sound track, from its start. Raises whatever is wrong with it."""
    with _opened(file) as container:
        if not container.streams.audio:
            raise BadRequestError.at("file", " has no sound track.")
        stream, samples = container.streams.audio[0], 0
        if stream.codec_context is None:
            raise BadRequestError.at("file", " has sound in a codec that cannot be decoded.")
        for block in _resampled(checked_frames(file, container, stream)):
            samples += len(block)
            if most_seconds is not None and samples > most_seconds * SAMPLE_RATE:
                raise _too_long(most_seconds)
            yield block


def check_audio_length(file: IO[bytes], most_seconds: float) -> None:
    """Refuses a recording that is too long by its packets' times, without decoding any."""
    with _opened(file) as container:
        for stream in container.streams.audio[:1]:
            stated = (container.duration or 0) / 1e6  # A browser's recorder writes none.
            if 0 < stated <= most_seconds:
                return
            if stated and container.format.name not in _WITH_GUESSED_LENGTH:
                raise _too_long(most_seconds)
            ticks = 0
            most_ticks = int(most_seconds / (stream.time_base or 1))
            for packet in container.demux(stream):
                if (ticks := ticks + (packet.duration or 0)) > most_ticks:
                    raise _too_long(most_seconds)


def require_decoder() -> None:
    if not hardware.has_extra("audio"):
        problem = f"Decoding audio needs PyAV. Run: {hardware.install_command('audio')}"
        raise BadRequestError(problem, "file")


@contextmanager
def _opened(file: IO[bytes]) -> Iterator["InputContainer"]:
    require_decoder()
    import av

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
        raise damaged(str(error.strerror).lower()) from None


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


def _resampled(frames: Iterator["AudioFrame"]) -> Iterator[F32]:
    """Mono blocks. Files that were joined may change their form on the way."""
    from av import AudioResampler

    def form(frame: "AudioFrame") -> tuple[int, str, str]:
        return frame.sample_rate, frame.format.name, frame.layout.name

    def mono(blocks: list["AudioFrame"]) -> Iterator[F32]:
        for block in blocks:
            channels = block.to_ndarray().reshape(block.samples, -1).T
            yield _mixed(np.ascontiguousarray(channels, np.float32))

    for (rate, _, _), run in groupby(frames, form):
        if rate < _LOWEST_RATE:
            raise damaged(f"it has only {rate} samples a second")
        if rate > _HIGHEST_RATE:
            raise damaged(f"it claims {rate} samples a second, and the limit is {_HIGHEST_RATE}")
        resampler = AudioResampler("flt", rate=SAMPLE_RATE, frame_size=_BLOCK_SAMPLES)
        try:
            for frame in run:
                frame.pts = None
                yield from mono(resampler.resample(frame))
            yield from mono(resampler.resample(None))
        finally:
            _release(resampler)


def _release(resampler: "AudioResampler") -> None:
    """Break the reference cycle between PyAV's filter graph and its filters.

    The graph holds megabytes of FFmpeg's buffers and has no way to be closed. The garbage
    collector counts only objects, so it would let thousands of graphs pile up.
    """
    from av.filter import Graph

    graphs = [held for held in gc.get_referents(resampler) if isinstance(held, Graph)]
    for filters in gc.get_referents(*graphs):
        if isinstance(filters, dict | list):
            filters.clear()


def _mixed(channels: F32) -> F32:
    """The channels' mean. A channel in opposite phase to the first is inverted, so none cancel."""
    if not np.abs(channels).max() < 1e6:
        raise damaged("it has samples that are not finite, or far out of range")
    if len(channels) > 1:
        centred = channels - channels.mean(axis=1, keepdims=True)
        norms = np.sqrt(np.einsum("ct,ct->c", centred, centred))
        products = np.einsum("ct,t->c", centred, centred[0])
        is_opposite = products < _LEAST_CORRELATION * norms * norms[0]
        channels = np.where(is_opposite[:, None], -channels, channels)
    mean: F32 = channels.mean(axis=0, dtype=np.float32)
    return mean


def _too_long(most_seconds: float) -> BadRequestError:
    problem = (
        f" is longer than the limit of {most_seconds / 60:g} minutes. "
        "Send it in parts, or use `tokenmill transcribe`, which has no limit."
    )
    return BadRequestError.at("file", problem)
