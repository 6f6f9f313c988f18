"""The body and the result of a prediction."""

from typing import Annotated

from pydantic import Field, StrictBool, computed_field
from typing_extensions import Required, TypedDict

from tokenmill.api.openai.results import Result
from tokenmill.contracts.options import GenerationOptions
from tokenmill.frontend.fields import RequestId, ResponseFormat

_MOST_PROMPTS = 256
# Each prompt's request gets a copy of it.
_LONGEST_SALT = 65_536


class FormattedPrompt(TypedDict, total=False):
    prompt: Required[str]
    use_prompt_format: bool | None


Prompt = str | FormattedPrompt


class PredictBody(GenerationOptions, total=False):
    prompt: Required[
        Prompt | Annotated[list[Prompt], Field(min_length=1, max_length=_MOST_PROMPTS)]
    ]
    model: str | None
    response_format: ResponseFormat | None
    echo: StrictBool | None
    cache_salt: Annotated[str, Field(max_length=_LONGEST_SALT)] | None
    user: str | None
    request_id: RequestId | None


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
