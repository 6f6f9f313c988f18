"""The bodies and replies of llama.cpp's own routes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictFloat, StrictInt, StrictStr
from typing_extensions import Required, TypedDict

from tokenmill.api.openai.schema import EmbeddingInput, RerankOptions
from tokenmill.contracts import limits
from tokenmill.contracts.options import PLAIN_IDS, Count, GenerationOptions, NumChoices, TopLogprobs

Pieces = Annotated[list[StrictInt | StrictStr], PLAIN_IDS]
"""One prompt, as token ids and texts in any mixture."""


class PromptObject(TypedDict, total=False):
    prompt_string: Required[str]
    multimodal_data: Annotated[list[str], Field(max_length=0)] | None


OnePrompt = StrictStr | Pieces | PromptObject


class GenerationBody(GenerationOptions, total=False):
    model: str | None
    stream: StrictBool | None
    n_predict: Count | None
    n_cmpl: NumChoices | None
    n_probs: TopLogprobs | None
    n_indent: Annotated[Count, Field(le=2**16)] | None
    repeat_penalty: Annotated[StrictFloat, Field(ge=1e-3, le=1e3)] | None
    samplers: list[str] | None
    grammar: str | None
    json_schema: dict[str, Any] | None
    return_tokens: StrictBool | None
    response_fields: Annotated[list[str], Field(max_length=256)] | None
    cache_prompt: StrictBool | None
    cache_salt: str | None


class LlamaCppCompletionBody(GenerationBody, total=False):
    prompt: Required[OnePrompt | Annotated[list[OnePrompt], Field(max_length=limits.MAX_SEQUENCES)]]


class ExtraFile(TypedDict, total=False):
    text: Required[str]
    filename: str | None


class InfillBody(GenerationBody, total=False):
    input_prefix: Required[str]
    input_suffix: Required[str]
    input_extra: Annotated[list[ExtraFile], Field(max_length=limits.MAX_INPUTS)] | None
    prompt: str | None
    """The start of the cursor's line, which follows `input_prefix`."""


class TextsRerankBody(RerankOptions, total=False):
    """The form of Hugging Face's Text Embeddings Inference."""

    query: Required[str]
    texts: Required[Annotated[list[str], Field(min_length=1, max_length=limits.MAX_INPUTS)]]
    return_text: StrictBool | None


class LlamaCppEmbeddingBody(TypedDict, total=False):
    model: str | None
    content: Required[EmbeddingInput]
    embd_normalize: Annotated[StrictInt, Field(ge=-1, le=2**16)] | None
    """The p of a p-norm, 2 by default. 0 scales to the range of int16, and -1 does nothing."""


class LlamaCppEmbedding(BaseModel):
    index: int
    embedding: list[list[float]]
    """One row, since the tokens are pooled."""


class Timings(BaseModel):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class CompletionPiece(BaseModel):
    """What a choice has gained in a stream."""

    index: int
    content: str
    tokens: list[int]
    stop: bool
    id_slot: int = -1
    completion_probabilities: list[dict[str, Any]] | None = None


class LlamaCppCompletion(CompletionPiece):
    model: str
    prompt: Any
    generation_settings: dict[str, Any]
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    has_new_line: bool
    truncated: bool
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    timings: Timings


class AppliedTemplate(BaseModel):
    prompt: str


class GenerationSettings(BaseModel):
    n_ctx: int
    params: dict[str, Any]
    """The server's own defaults for the model."""


class Modalities(BaseModel):
    vision: bool
    audio: bool = False
    video: bool = False


class Props(BaseModel):
    default_generation_settings: GenerationSettings
    total_slots: int
    model_alias: str
    model_path: str
    """The model's name, since a path on the server is not for its clients."""
    modalities: Modalities
    chat_template: str
    bos_token: str
    eos_token: str
    build_info: str
    endpoint_slots: bool = False
    endpoint_props: bool = False
    endpoint_metrics: bool = True
