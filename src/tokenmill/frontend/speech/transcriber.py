"""Follows a recording window by window, as in section 4.5 of Whisper's paper (arXiv:2212.04356)."""

import hashlib
from collections.abc import Generator, Iterator
from dataclasses import fields

import numpy as np

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.prompt import EncoderInput, Prompt
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.contracts.request import EngineRequest, RequestStats, SamplingParams
from tokenmill.frontend.encoder_inputs import source_prompt
from tokenmill.frontend.events import End, Event, Segment, Start, Transcribed
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.request import TranscriptionRequest
from tokenmill.frontend.speech.window import WindowPass
from tokenmill.frontend.speech_tokens import TranscriptGrammar
from tokenmill.ir.arrays import F32
from tokenmill.media import spectrogram
from tokenmill.media.audio import check_audio_length, decode_audio
from tokenmill.media.spectrogram import FRAMES_A_SECOND, SILENT_LEVEL, Spectrogram
from tokenmill.text.languages import NAMES, language_code

# For a window on which the model gets stuck.
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# Timestamps that barely advance must not make thousands of passes over one window.
_LEAST_ADVANCE = FRAMES_A_SECOND // 2
# After a longer pause, the model starts its segment too early, and loses words at the window's end.
_LONG_PAUSE = 2 * FRAMES_A_SECOND
_LEAD_IN = FRAMES_A_SECOND // 2
# Their spectrogram takes up to 20 MB.
_MOST_KEPT_FRAMES = 6 * 60 * FRAMES_A_SECOND

Step = WindowPass | list[Event]
"""A pass that the caller runs to its end before it takes the next step, or a group of events.

An empty group is only a chance to cancel.
"""


class Transcriber:
    """Creating one checks the options. No step takes long, and any thread may take it."""

    def __init__(self, model: LoadedModel, request: TranscriptionRequest) -> None:
        model.require("transcribe")
        assert model.speech is not None and model.plan.audio is not None
        self._model, self._request = model, request
        self._tokens, self._audio = model.speech, model.plan.audio
        self._language = self._checked_language()
        hint = request.prompt.strip()
        tokens = self._tokens.encode(f" {hint}") if hint else []
        # The model was trained with earlier text in at most half of its window.
        kept = tokens[-(model.context_window // 2 - 1) :]
        self._truncated_tokens = len(tokens) - len(kept)
        self._opening = [*([self._tokens.previous, *kept] if kept else []), self._tokens.start]
        self._stats = RequestStats(0)

    def steps(self) -> Iterator[Step]:
        """The events are [Start], a `Transcribed` for each window, and [End].

        A first reading finds the recording's faults, its length and its loudest level, against
        which all others are measured. A long one is then decoded again, to bound the memory.
        """
        request, bins = self._request, self._audio.mel_bins
        if request.most_seconds is not None:
            check_audio_length(request.file, request.most_seconds)
        total, peak, kept = 0, SILENT_LEVEL, []
        for levels in spectrogram.log_mel(decode_audio(request.file, request.most_seconds), bins):
            total, peak = total + len(levels), max(peak, float(levels.max()))
            if total <= _MOST_KEPT_FRAMES:
                kept.append(levels)
            yield []
        yield [Start(0, truncated_tokens=self._truncated_tokens)]

        blocks: Iterator[F32] = iter(kept)
        if total > _MOST_KEPT_FRAMES:
            kept.clear()
            blocks = spectrogram.log_mel(decode_audio(request.file), bins)
        recording = Spectrogram(blocks, bins, peak)
        size, start = 2 * self._audio.rows, 0
        while start < total:
            levels = recording.window(start, size)
            segments: list[Segment] = []
            if not (advance := _opening_pause(levels, is_last=start + size >= total)):
                # As in transformers, silence fills up a recording that is shorter than a window.
                silence = np.full((max(0, size - total), bins), recording.floor)
                result = yield from self._passes(np.concatenate([levels, silence]))
                segments, advance = self._segments(result, start, levels)
                if segments:
                    self._language = result.language
            start = min(total, start + max(advance, _LEAST_ADVANCE))
            seconds = start / FRAMES_A_SECOND, total / FRAMES_A_SECOND
            yield [Transcribed(segments, NAMES.get(self._language or ""), *seconds)]
        yield [End(self._stats)]

    def _checked_language(self) -> str | None:
        known, given = self._tokens.languages or ["en"], self._request.language or ""
        if self._request.translates and not self._tokens.languages:
            raise BadRequestError("This model knows only English, so it cannot translate.", "model")
        if (code := language_code(given)) in ("", "auto"):
            return None
        if code not in known:
            problem = f" {given[:40]!r} is not one that this model knows: {', '.join(known)}."
            raise BadRequestError.at("language", problem)
        return code

    def _passes(self, levels: F32) -> Generator[Step, None, WindowPass]:
        """Returns the first pass that does not get stuck, or else the last."""
        rows = self._audio.rows
        features = spectrogram.encoder_rows(levels, rows)
        encoder_input = EncoderInput("encoder", [-1] * rows, range(rows), features=lambda: features)
        prompt = source_prompt(encoder_input, hashlib.sha256(levels.data).digest(), self._opening)
        asked = self._request.temperature
        for temperature in (asked, *(own for own in _RETRY_TEMPERATURES if own > asked)):
            yield (result := self._pass(prompt, temperature))
            self._stats = _summed(self._stats, result.stats)
            if result.is_silent or not result.is_stuck:
                break
        return result

    def _pass(self, prompt: Prompt, temperature: float) -> WindowPass:
        tokens, request = self._tokens, self._request
        header = []
        if languages := tokens.languages:
            choices = [languages[self._language]] if self._language else [*languages.values()]
            header = [choices, [tokens.translate if request.translates else tokens.transcribe]]
        engine_request = EngineRequest(
            id=request.id,
            prompts=[prompt],
            sampling=SamplingParams(
                {"temperature": temperature},
                seed=request.seed,
                stop_tokens=frozenset([tokens.end]),
                top_logprobs=limits.MAX_TOP_LOGPROBS,
            ),
            form=ReplyForm(
                grammar=TranscriptGrammar(tokens, header), first_timestamp=tokens.first_timestamp
            ),
            cache_salt=request.cache_salt,
            priority=request.priority,
        )
        return WindowPass(self._model, engine_request, len(header))

    def _segments(self, result: WindowPass, start: int, levels: F32) -> tuple[list[Segment], int]:
        """The window's segments, and the frames by which the next one is later."""
        if result.is_silent:
            return [], len(levels)
        spans, advance = result.spans(len(levels))
        rest = levels[spans[-1].end :]
        if _LONG_PAUSE <= spectrogram.quiet_frames(rest) < len(rest):
            advance = spans[-1].end  # The model has taken a pause for the end.
        segments = [
            Segment(
                seek=start,
                start=(start + span.start) / FRAMES_A_SECOND,
                end=(start + span.end) / FRAMES_A_SECOND,
                text=text,
                tokens=span.tokens,
                temperature=result.temperature,
                avg_logprob=result.average_logprob,
                compression_ratio=result.compression_ratio,
                no_speech_prob=result.no_speech_probability,
            )
            for span in spans
            if (text := self._tokens.decode(span.tokens)).strip()
        ]
        return segments, advance


def _opening_pause(levels: F32, is_last: bool) -> int:
    """The frames to pass over at a window's start, which may be none or all."""
    quiet = spectrogram.quiet_frames(levels)
    if quiet == len(levels) and is_last:
        return quiet
    return quiet - _LEAD_IN if quiet >= _LONG_PAUSE else 0


def _summed(first: RequestStats, second: RequestStats) -> RequestStats:
    names = (field.name for field in fields(RequestStats))
    return RequestStats(**{name: getattr(first, name) + getattr(second, name) for name in names})
