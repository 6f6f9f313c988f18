"""One pass of the model over one window of a recording, and the segments that it gives."""

import math
import zlib
from dataclasses import dataclass
from itertools import pairwise

from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.request import (
    ALTERNATIVE,
    EncodeRequest,
    EngineRequest,
    RequestStats,
    TokenLogprob,
    Update,
)
from tokenmill.frontend.events import Event
from tokenmill.frontend.model import LoadedModel

FRAMES_A_TIMESTAMP = 2

# The thresholds of the paper's section 4.5.
_MOST_COMPRESSION = 2.4
_MOST_NO_SPEECH = 0.6
_LEAST_LOGPROB = -1.0


@dataclass(frozen=True)
class Span:
    """A segment's tokens, and its frames within the window."""

    start: int
    end: int
    tokens: list[int]


class WindowPass:
    """A `PreparedRequest` that keeps its reply. The properties hold once it has ended."""

    def __init__(self, model: LoadedModel, request: EngineRequest, header_length: int) -> None:
        assert model.speech is not None
        self.model = model
        self.engine_request: EngineRequest | EncodeRequest = request
        self.prompt_tokens = request.prompts[0].given_length
        self.temperature = request.sampling.options.get("temperature") or 0.0
        self.stats = RequestStats(0)
        self._tokens = model.speech
        self._header_length = header_length
        self._reply: list[TokenLogprob] = []

    def events(self, update: Update) -> list[list[Event]]:
        if update.error is not None:
            raise update.error
        for delta in update.deltas:
            if delta.finish_reason == "abort":
                raise GenerationError("The request was aborted.")
            self._reply += delta.logprobs
        self.stats = update.stats or self.stats
        return []

    @property
    def language(self) -> str:
        codes = {token: code for code, token in self._tokens.languages.items()}
        return codes.get(self._reply[0].token, "en")

    @property
    def no_speech_probability(self) -> float:
        """It is 0 unless that token is among the first token's alternatives."""
        alternatives = dict(ALTERNATIVE.iter_unpack(self._reply[0].alternatives))
        return math.exp(alternatives.get(self._tokens.no_speech, -math.inf))

    @property
    def average_logprob(self) -> float:
        """Without the first timestamp, which the model is made to write."""
        chosen = self._reply[self._header_length + 1 :]
        return sum(token.logprob for token in chosen) / len(chosen)

    @property
    def compression_ratio(self) -> float:
        text = self._tokens.decode(self._body).encode()
        return len(text) / len(zlib.compress(text))

    @property
    def is_silent(self) -> bool:
        is_doubtful = self.average_logprob < _LEAST_LOGPROB
        return is_doubtful and self.no_speech_probability > _MOST_NO_SPEECH

    @property
    def is_stuck(self) -> bool:
        """Whether the model looped until the token limit. Speech that really repeats ends."""
        has_ended = self._reply[-1].token == self._tokens.end
        return not has_ended and self.compression_ratio > _MOST_COMPRESSION

    def spans(self, frames: int) -> tuple[list[Span], int]:
        """The segments of a window of so many frames, and the frame at which the next one starts.

        A segment that the window's end has cut is left to the next window.
        """
        body, first = self._body, self._tokens.first_timestamp

        def frame_of(token: int) -> int:
            return min(frames, (token - first) * FRAMES_A_TIMESTAMP)

        starts = [
            index for index in range(1, len(body)) if min(body[index - 1 : index + 1]) >= first
        ]
        if not starts:
            end = frame_of(body[-1]) if body[-1] > first else frames
            return [Span(frame_of(body[0]), end, body)], frames
        has_no_more = body[-2] < first <= body[-1]
        bounds = [0, *starts, len(body)] if has_no_more else [0, *starts]
        spans = [
            Span(frame_of(body[start]), frame_of(body[end - 1]), body[start:end])
            for start, end in pairwise(bounds)
        ]
        return spans, frames if has_no_more else spans[-1].end

    @property
    def _body(self) -> list[int]:
        scored = self._reply[self._header_length :]
        return [one.token for one in scored if one.token != self._tokens.end]
