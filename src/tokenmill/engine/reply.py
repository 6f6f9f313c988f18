"""Turns one choice's tokens into the text, reasoning and calls of its deltas."""

from tokenmill.contracts.request import CallDelta, Delta, EngineRequest, FinishReason
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.reply_parser import ReplyParser, markup_of
from tokenmill.text.stop_strings import StopStrings
from tokenmill.text.tokenizer import Tokenizer


class _Collector:
    """Takes the parser's findings into the current delta, up to a stop string."""

    def __init__(self, stops: StopStrings) -> None:
        self.delta = Delta(0)
        self.stops = stops
        self.watches_stops = True
        self.calls = 0

    def reasoning(self, text: str) -> None:
        self.delta.reasoning += text

    def content(self, text: str) -> None:
        if self.stops.matched is None:
            self.delta.text += self.stops.add(text) if self.watches_stops else text

    def start_call(self, name: str) -> None:
        if self.stops.matched is None:
            self.delta.text += self.stops.finish()
            self.delta.calls.append(CallDelta(self.calls, name))
            self.calls += 1

    def arguments(self, text: str) -> None:
        if text and self.stops.matched is None:
            if not self.delta.calls:
                self.delta.calls.append(CallDelta(self.calls - 1))
            self.delta.calls[-1].arguments += text


class Reply:
    def __init__(self, request: EngineRequest, tokenizer: Tokenizer) -> None:
        controls = tokenizer.control_ids
        markup = markup_of(request.form)
        visible = {token for text, token in controls.items() if text in markup}
        if request.sampling.shows_control_tokens:
            visible = set(controls.values())
        self._detokenizer = Detokenizer(tokenizer, request.form.keeps_leading_space, visible)
        self._collector = _Collector(StopStrings(request.sampling.stop))
        self._parser = ReplyParser(request.form, self._collector)

    @property
    def is_thinking(self) -> bool:
        return self._parser.is_thinking

    @property
    def has_met_stop(self) -> bool:
        return self._collector.stops.matched is not None

    def add(self, token: int, delta: Delta, watches_stops: bool) -> bool:
        """Returns whether the token belongs to the thoughts."""
        collector, parser = self._collector, self._parser
        collector.delta, collector.watches_stops = delta, watches_stops
        was_thinking = parser.is_thinking
        parser.add(self._detokenizer.add(token))
        return was_thinking or parser.is_thinking

    def finish(self, reason: FinishReason, delta: Delta) -> None:
        """Release the text that was held back."""
        collector = self._collector
        collector.delta = delta
        self._parser.add(self._detokenizer.finish())
        self._parser.finish()
        delta.text += collector.stops.finish()
        if self.has_met_stop:
            reason, delta.stop_string = "stop", collector.stops.matched
        delta.finish_reason = "tool_calls" if reason == "stop" and collector.calls else reason
