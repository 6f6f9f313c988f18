"""From our events to the results of a prediction."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.frontend.events import Event, Scores, Vectors, join_events
from tokenmill.server.llm_inference.schema import PredictionResult


@dataclass(frozen=True)
class _Outcome:
    text: str
    input_tokens: int
    engine_seconds: float
    generated_tokens: int = 0
    finish_reason: str | None = None


def results_of(replies: Sequence[tuple[list[Event], float]]) -> list[PredictionResult]:
    """Each reply is one prompt's events, and the seconds that they took to come."""
    outcomes = [(_outcome(events, seconds), seconds) for events, seconds in replies]
    inputs = sum(outcome.input_tokens for outcome, _ in outcomes)
    generated = sum(outcome.generated_tokens for outcome, _ in outcomes)
    return [
        PredictionResult(
            generated_text=outcome.text,
            finish_reason=outcome.finish_reason,
            num_input_tokens=outcome.input_tokens,
            num_input_tokens_batch=inputs,
            num_generated_tokens=outcome.generated_tokens,
            num_generated_tokens_batch=generated,
            preprocessing_time=max(0, seconds - outcome.engine_seconds),
            generation_time=outcome.engine_seconds,
        )
        for outcome, seconds in outcomes
    ]


def _outcome(events: list[Event], seconds: float) -> _Outcome:
    """A model that writes no text gives JSON in its place."""
    match events[-1]:
        case Vectors(rows, prompt_tokens):
            return _Outcome(json.dumps(rows[0].tolist()), prompt_tokens, seconds)
        case Scores(logits, scores, labels, prompt_tokens):
            best = {"label": labels[logits[0].argmax()], "score": float(scores[0].max())}
            return _Outcome(json.dumps(best), prompt_tokens, seconds)
    (choice,), stats = join_events(events)
    assert stats is not None
    return _Outcome(
        choice.text,
        stats.prompt_tokens,
        stats.total_seconds,
        stats.completion_tokens,
        choice.finish_reason,
    )
