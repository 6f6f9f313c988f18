"""Whisper's log-mel spectrogram, computed block by block (arXiv:2212.04356, section 2.2)."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenmill.ir.arrays import F32
from tokenmill.media.audio import SAMPLE_RATE

FRAMES_A_SECOND = 100
SILENT_LEVEL = -10.0
"""Levels are log10 of a mel bin's power, so a step of 1 is 10 dB."""

_HOP = SAMPLE_RATE // FRAMES_A_SECOND
_FFT_SIZE = 400
_HANN = np.hanning(_FFT_SIZE + 1)[:-1].astype(np.float32)
_DYNAMIC_RANGE = 8.0
_BANDS = 8
_FRAMES_A_SYLLABLE = 10
_FRAMES_A_STRETCH = 200
# In a band and over a syllable's time, steady noise rises by less than 6 dB.
_LEAST_RISE = 0.6


def log_mel(blocks: Iterable[F32], bins: int) -> Iterator[F32]:
    """Blocks of [frame, mel bin]. Frame n is centred on the sample n * 160."""
    half = _FFT_SIZE // 2
    pending, has_begun = np.zeros(0, np.float32), False
    for block in blocks:
        pending = np.concatenate([pending, block])
        if len(pending) < _FFT_SIZE:
            continue
        if not has_begun:
            pending, has_begun = np.pad(pending, (half, 0), "reflect"), True
        levels = _levels(pending, bins)
        pending = pending[len(levels) * _HOP :]
        yield levels
    if has_begun and len(pending) >= half + _HOP:
        yield _levels(np.pad(pending, (0, half - _HOP)), bins)


def _levels(samples: F32, bins: int) -> F32:
    spectrum = np.fft.rfft(sliding_window_view(samples, _FFT_SIZE)[::_HOP] * _HANN)
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T, np.float32)
    # A matrix product would wake the threads of BLAS, which then spin beside the engine's.
    mel = [np.einsum("f,ft->t", weights, power[own]) for own, weights in _mel_filters(bins)]
    levels: F32 = np.log10(np.maximum(np.stack(mel, axis=1), np.float32(10**SILENT_LEVEL)))
    return levels


@cache
def _mel_filters(bins: int) -> list[tuple[slice, F32]]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / log_step, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15)))
    frequencies = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE)
    filters = []
    for low, middle, high in sliding_window_view(edges, 3):
        own = slice(*np.searchsorted(frequencies, [low, high]))
        weights = np.interp(frequencies[own], [low, middle, high], [0, 2 / (high - low), 0])
        filters.append((own, weights.astype(np.float32)))
    return filters


class Spectrogram:
    """Gives windows of a recording in rising order, and keeps only the latest."""

    def __init__(self, blocks: Iterator[F32], bins: int, peak: float) -> None:
        """`peak` is the highest level of the whole recording."""
        self.floor = np.float32(max(SILENT_LEVEL, peak - _DYNAMIC_RANGE))
        self._blocks = blocks
        self._start = 0
        self._levels = np.zeros((0, bins), np.float32)

    def window(self, start: int, frames: int) -> F32:
        """[frame, mel bin], with fewer frames at the recording's end."""
        held = [self._levels]
        end = self._start + len(self._levels)
        while end < start + frames and (block := next(self._blocks, None)) is not None:
            held.append(np.maximum(block, self.floor))
            end += len(block)
        self._levels, self._start = np.concatenate(held)[start - self._start :], start
        return self._levels[:frames]


def quiet_frames(levels: F32) -> int:
    """How many of the first frames hold only silence, hum or hiss.

    Sound begins where a band rises well above the level that it usually has around that time,
    and falls again later. Noise that only sets in, as when a microphone opens, does not.
    """
    if len(levels) <= _FRAMES_A_SYLLABLE:
        return len(levels)
    bands = np.stack([own.mean(axis=1) for own in np.array_split(levels, _BANDS, axis=1)])
    smooth = sliding_window_view(bands, _FRAMES_A_SYLLABLE, axis=1).mean(axis=2)
    stretches = np.array_split(smooth, max(1, len(levels) // _FRAMES_A_STRETCH), axis=1)
    rises = np.hstack([own - np.quantile(own, 0.25, axis=1, keepdims=True) for own in stretches])
    falls = smooth - np.minimum.accumulate(smooth[:, ::-1], axis=1)[:, ::-1]
    is_sound = (np.minimum(rises, falls) > _LEAST_RISE).any(axis=0)
    return int(is_sound.argmax()) if is_sound.any() else len(levels)


def encoder_rows(levels: F32, rows: int) -> F32:
    """A window as `AudioInput` describes it. Zeros follow its last frame."""
    bins = levels.shape[1]
    padded = np.pad((levels + 4) / 4, ((2, 2 * rows + 1 - len(levels)), (0, 0)))
    features = np.ones((rows, 5 * bins + 1), np.float32)
    features[:, :-1] = sliding_window_view(padded.ravel(), 5 * bins)[:: 2 * bins]
    features[0, -1] = 0
    return features
