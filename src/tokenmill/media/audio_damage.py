"""Notices sound that is lost to damage. FFmpeg passes over most of it without a word."""

import math
import os
import re
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

from tokenmill.contracts.errors import BadRequestError

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

# A cut frame, or a few bad bytes, cost no word.
_MOST_LOST_SECONDS = 0.5
# The headers of an Ogg page or a Matroska cluster, which lie between packets.
_MOST_HEADER_BYTES = 512
# In Ogg, a gap shows only some packets after the bytes that were skipped.
_MOST_GAP_DELAY = 2.0
_PIECE_BYTES = 2**20
# The header of an ID3v2 tag, and the footer of an APE tag, each with the tag's size.
_ID3_TAG = re.compile(rb"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)
_APE_TAG = re.compile(rb"APETAGEX.{4}(.{4}).{7}[\x00\x80]", re.DOTALL)
_WAV_METADATA = re.compile(rb"(?!RIFF)(ID3|TAG|[\w ]{4})")


def damaged(cause: str) -> BadRequestError:
    return BadRequestError.at("file", f" is damaged: {cause}.")


def checked_frames(
    file: IO[bytes], container: "InputContainer", stream: "AudioStream"
) -> Iterator["AudioFrame"]:
    """The stream's frames. Raises once it is clear that more than a moment of them is missing."""
    from av import FFmpegError

    kind = _CHECKS.get(container.format.name.partition(",")[0], _Check)
    check = kind(file, container, stream)
    for packet in container.demux() if kind is _GapCheck else container.demux(stream):
        if packet.size:
            check.note_packet(packet)
        if packet.stream.index != stream.index:
            continue
        try:
            frames = stream.decode(packet)
        except FFmpegError:
            check.note_failure(packet)
            continue
        check.note_success(packet)
        check.seconds += sum(frame.samples / frame.sample_rate for frame in frames)
        yield from frames
    position = file.tell()
    check.finish(file.seek(0, os.SEEK_END))
    file.seek(position)


def _seconds(ticks: int | None, owner: "Packet[Any] | AudioStream") -> float:
    return float((ticks or 0) * (owner.time_base or 0))


class _Check:
    """For any container: the packets that do not decode."""

    def __init__(self, file: IO[bytes], container: "InputContainer", stream: "AudioStream") -> None:
        self.seconds = 0.0
        """How much is decoded so far."""
        self._file, self._container, self._stream = file, container, stream
        self._lost_seconds = 0.0
        self._position = self._end = 0
        """Where the latest packet lies in the file. Those of one page or block share a position."""

    def note_packet(self, packet: "Packet[Any]") -> None:
        if packet.pos is not None and packet.pos != self._position:
            self._position = self._end = packet.pos
        self._end += packet.size

    def note_success(self, packet: "Packet[Any]") -> None:
        pass

    def note_failure(self, packet: "Packet[Any]") -> None:
        self._lose(_seconds(packet.duration, packet) or 0.02)

    def finish(self, file_size: int) -> None:
        pass

    def _lose(self, seconds: float) -> None:
        self._lost_seconds += seconds
        if self._lost_seconds > _MOST_LOST_SECONDS:
            raise damaged(f"its sound cannot be decoded near {self.seconds:.1f} s")


class _LengthCheck(_Check):
    """For containers that state their exact length. Others estimate it, or leave it out."""

    def finish(self, file_size: int) -> None:
        stated = _seconds(self._stream.duration, self._stream)
        if self.seconds < stated - _MOST_LOST_SECONDS:
            raise damaged(f"it ends after {self.seconds:.1f} of its {stated:.1f} seconds")


class _GapCheck(_Check):
    """For packets with their own times. A gap is damage only if bytes were skipped with it.

    Recorders of calls also leave gaps, where nobody speaks.
    """

    _skipped_at = -math.inf
    _sound_end: float | None = None
    _any_end = 0.0

    def note_packet(self, packet: "Packet[Any]") -> None:
        if self._sound_end is not None and (packet.pos or 0) - self._end > _MOST_HEADER_BYTES:
            self._skipped_at = self.seconds
        super().note_packet(packet)
        if packet.pts is None:
            return
        start = _seconds(packet.pts, packet)
        end = start + _seconds(packet.duration, packet)
        self._any_end = max(self._any_end, end)
        if packet.stream.index != self._stream.index:
            return
        gap = 0 if self._sound_end is None else start - self._sound_end
        if gap > _MOST_LOST_SECONDS and self.seconds - self._skipped_at < _MOST_GAP_DELAY:
            self._lose(gap)
        self._sound_end = end

    def finish(self, file_size: int) -> None:
        gap = (self._container.duration or 0) / 1e6 - self._any_end
        unread = file_size - self._end
        # A whole file ends with its index, which is far smaller than the sound that it points to.
        expected = gap * self._end / max(self._any_end, _MOST_LOST_SECONDS)
        if gap > _MOST_LOST_SECONDS and unread > expected / 2:
            self._lose(gap)


class _ByteCheck(_Check):
    """For bare frames, as in MP3. They have no times, so the bytes that gave no sound count."""

    _first: int | None = None
    _good_bytes = _trailing_bytes = 0

    def note_success(self, packet: "Packet[Any]") -> None:
        if packet.size:
            self._first = (packet.pos or 0) if self._first is None else self._first
            self._good_bytes += packet.size
            self._trailing_bytes = 0

    def note_failure(self, packet: "Packet[Any]") -> None:
        self._trailing_bytes += packet.size

    def finish(self, file_size: int) -> None:
        if self._first is None:
            raise damaged("none of its sound can be decoded")
        lost = file_size - self._first - self._good_bytes - self._trailing_bytes
        seconds_a_byte = self.seconds / self._good_bytes
        if lost * seconds_a_byte > _MOST_LOST_SECONDS:
            lost -= self._tag_bytes(self._first)
        if (seconds := lost * seconds_a_byte) > _MOST_LOST_SECONDS:
            raise damaged(f"about {seconds:.1f} seconds of its sound cannot be decoded")

    def _tag_bytes(self, start: int) -> int:
        """Files that were joined have tags between them, often with a large picture."""
        total = 0
        self._file.seek(start)
        while piece := self._file.read(_PIECE_BYTES):
            for size in _ID3_TAG.findall(piece):
                total += sum(byte << 7 * place for place, byte in enumerate(reversed(size)))
            total += sum(int.from_bytes(size, "little") for size in _APE_TAG.findall(piece))
        return total


class _WavCheck(_Check):
    """A recorder that was stopped, or the joining of files, leaves sound past the stated end."""

    def finish(self, file_size: int) -> None:
        if not self._end or (file_size - self._end) * self.seconds < _MOST_LOST_SECONDS * self._end:
            return
        self._file.seek(self._end)
        rest = self._file.read(_PIECE_BYTES).lstrip(b"\0")
        if rest and not _WAV_METADATA.match(rest):
            raise damaged(
                f"its header says that it ends after {self.seconds:.1f} s, but it goes on"
            )


_CHECKS: dict[str, type[_Check]] = {
    "flac": _LengthCheck,
    "mov": _LengthCheck,
    "ogg": _GapCheck,
    "matroska": _GapCheck,
    "mp3": _ByteCheck,
    "aac": _ByteCheck,
    "wav": _WavCheck,
}
