"""What a prediction returns."""

import json
from typing import Any

from pydantic import computed_field

from tokenmill.api.pooled_results import Classifications, Embeddings
from tokenmill.api.results import ChatCompletion, Result


class PredictionResult(Result):
    """Times are seconds. A batch is the prompts of one request."""

    generated_text: str
    finish_reason: str | None
    num_input_tokens: int
    num_input_tokens_batch: int
    num_generated_tokens: int
    num_generated_tokens_batch: int
    preprocessing_time: float
    """All that is not spent in the engine: waiting for a replica, tokenizing and sending."""
    generation_time: float
    postprocessing_time: float = 0.0

    @computed_field
    def total_time(self) -> float:
        return self.preprocessing_time + self.generation_time + self.postprocessing_time

    @computed_field
    def num_total_tokens(self) -> int:
        return self.num_input_tokens + self.num_generated_tokens

    @computed_field
    def num_total_tokens_batch(self) -> int:
        return self.num_input_tokens_batch + self.num_generated_tokens_batch


def results_of(timed_replies: list[tuple[Any, float]]) -> list[PredictionResult]:
    usages = [reply.usage for reply, _ in timed_replies]
    inputs = sum(usage.prompt_tokens for usage in usages)
    outputs = sum(usage.total_tokens for usage in usages) - inputs
    results = []
    for reply, seconds in timed_replies:
        usage, (text, finish_reason) = reply.usage, _outcome(reply)
        in_engine = getattr(usage, "extra", {}).get("end_to_end_latency_s", seconds)
        result = PredictionResult(
            generated_text=text,
            finish_reason=finish_reason,
            num_input_tokens=usage.prompt_tokens,
            num_input_tokens_batch=inputs,
            num_generated_tokens=usage.total_tokens - usage.prompt_tokens,
            num_generated_tokens_batch=outputs,
            preprocessing_time=max(0, seconds - in_engine),
            generation_time=in_engine,
        )
        results.append(result)
    return results


def _outcome(reply: Any) -> tuple[str, str | None]:
    if isinstance(reply, Embeddings):
        return json.dumps(reply.data[0].embedding), None
    if isinstance(reply, Classifications):
        best = reply.data[0]
        return json.dumps({"label": best.label, "score": max(best.probs)}), None
    choice = reply.choices[0]
    text = choice.message.content if isinstance(reply, ChatCompletion) else choice.text
    return text or "", choice.finish_reason
