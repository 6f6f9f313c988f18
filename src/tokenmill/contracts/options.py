"""The sampling options, each declared once with its type, range and help.

The Python API, the bodies of every dialect, the `defaults` of the model file and the chat's `/set`
all inherit from these classes, and pydantic validates them. None always means the default.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    StrictBool,
    WrapValidator,
    with_config,
)
from typing_extensions import TypedDict

from tokenmill.contracts import limits


def _refuse_non_numbers(value: object) -> object:
    """Strict mode would also refuse NumPy's numbers, and 2.0 for a count."""
    if isinstance(value, bool | str):
        raise ValueError("Input should be a number")
    return value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _copy_plain_ids(value: object, validate: Callable[[object], object]) -> object:
    """A request may have millions of ids, and this is several times as fast as validating each."""
    if type(value) is list and value and all(type(item) is int for item in value):
        return value.copy()
    return validate(value)


PLAIN_IDS = WrapValidator(_copy_plain_ids)
"""For a list that takes any number of any integers, among other things."""
_NUMERIC = BeforeValidator(_refuse_non_numbers)
_FINITE = Field(allow_inf_nan=False)

Count = Annotated[int, Field(ge=0), _NUMERIC]
Integer = Annotated[int, _NUMERIC]
TokenIds = Annotated[list[Integer], PLAIN_IDS]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS), _NUMERIC]
NumChoices = Annotated[int, Field(ge=1, le=limits.MAX_CHOICES), _NUMERIC]

_Bias = Annotated[float, Field(ge=-100, le=100), _FINITE, _NUMERIC]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
_StopList = Annotated[list[_Stop], Field(max_length=limits.MAX_STOPS)]
Stops = Annotated[
    list[_Stop] | str,
    GetPydanticSchema(lambda _, handler: handler(_StopList)),
    BeforeValidator(_as_list, json_schema_input_type=_StopList | _Stop),
]
"""Callers may give one string, and validation always returns a list."""
BudgetMessage = Annotated[str, Field(max_length=4096)]
Priority = Annotated[
    int,
    Field(ge=-(2**63), lt=2**63, description="A lower number runs sooner. The default is 0."),
    _NUMERIC,
]


class SamplingOptions(TypedDict, total=False):
    """What shapes the distribution of the next token.

    A model's generation config may set each of these under the same name. The engine gets them
    as `SamplingParams.options`, without those that nobody has set.
    """

    temperature: Annotated[
        float | None,
        Field(ge=0, le=1e6, description="Divides the logits. 0 is greedy."),
        _FINITE,
        _NUMERIC,
    ]
    top_p: Annotated[
        float | None,
        Field(ge=0, le=1, description="Keeps the likeliest tokens that reach this probability."),
        _FINITE,
        _NUMERIC,
    ]
    top_k: Annotated[
        int | None,
        Field(ge=-1, description="Keeps this many of the likeliest tokens. 0 and -1 keep all."),
        _NUMERIC,
    ]
    min_p: Annotated[
        float | None,
        Field(ge=0, le=1, description="Drops tokens below this share of the top probability."),
        _FINITE,
        _NUMERIC,
    ]
    typical_p: Annotated[
        float | None,
        Field(gt=0, le=1, description="Keeps the most typical tokens that reach this probability."),
        _FINITE,
        _NUMERIC,
    ]
    frequency_penalty: Annotated[
        float | None,
        Field(ge=-2, le=2, description="Lowers a token's logit for each time it is in the reply."),
        _FINITE,
        _NUMERIC,
    ]
    presence_penalty: Annotated[
        float | None,
        Field(ge=-2, le=2, description="Lowers the logit of each token that is in the reply."),
        _FINITE,
        _NUMERIC,
    ]
    repetition_penalty: Annotated[
        float | None,
        Field(ge=1e-3, le=1e3, description="Scales down the tokens of the prompt and the reply."),
        _FINITE,
        _NUMERIC,
    ]


class BeamOptions(TypedDict, total=False):
    """A beam search, with the names and meanings of transformers' generation config."""

    num_beams: Annotated[
        int | None,
        Field(ge=1, le=limits.MAX_BEAMS, description="Searches this many replies for the best."),
        _NUMERIC,
    ]
    length_penalty: Annotated[
        float | None,
        Field(ge=-10, le=10, description="Divides a beam's score by this power of its length."),
        _FINITE,
        _NUMERIC,
    ]
    early_stopping: Annotated[
        StrictBool | Literal["never"] | None,
        Field(description="True ends a search once it has as many whole replies as beams."),
    ]


class CommonOptions(SamplingOptions, BeamOptions, total=False):
    """What a request and a server's defaults both take."""

    repeat_last_n: Annotated[
        int | None,
        Field(ge=-1, description="The penalties count this many last tokens, or with -1 all."),
        _NUMERIC,
    ]
    min_tokens: Annotated[
        Count | None, Field(description="No end token or stop string counts before this many.")
    ]
    seed: Annotated[Integer | None, Field(description="Makes the random draws repeatable.")]
    stop: Annotated[Stops | None, Field(description="The reply is cut before any of these.")]
    thinking_token_budget: Annotated[
        int | None,
        Field(ge=-1, description="Thoughts are closed after this many tokens. -1 sets no limit."),
        _NUMERIC,
    ]
    reasoning_budget_message: Annotated[
        BudgetMessage | None, Field(description="Ends the thoughts that have spent their budget.")
    ]


class TokenOptions(TypedDict, total=False):
    """What only a request takes."""

    logit_bias: Annotated[
        Mapping[int, _Bias] | None,
        Field(max_length=limits.MAX_LOGIT_BIASES, description="Added to the logits, by token id."),
    ]
    ignore_eos: Annotated[
        StrictBool | None, Field(description="Goes on past the model's end tokens.")
    ]
    priority: Priority | None


class GenerationOptions(CommonOptions, TokenOptions, total=False):
    """All options of a request for text."""

    max_tokens: Annotated[Count | None, Field(description="The most tokens of each choice.")]
    stop_token_ids: Annotated[
        list[Integer] | None, Field(max_length=limits.MAX_STOPS, description="Further end tokens.")
    ]
    allowed_token_ids: Annotated[
        TokenIds | None,
        Field(description="If it has any tokens, no others are sampled."),
    ]
    bad_words: Annotated[
        _StopList | None, Field(description="The reply never completes these words' tokens.")
    ]


@with_config(ConfigDict(extra="forbid"))
class ServedDefaults(CommonOptions, total=False):
    """What a server lays over the model's defaults, and under a request's options."""

    max_tokens: Annotated[
        int | None, Field(ge=1, description="The most tokens of each choice."), _NUMERIC
    ]
    stop_token_ids: Annotated[
        list[Count | list[Count]] | None,
        Field(description="Tokens, or runs of them, whose text is a stop string."),
    ]
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, Field(description="Variables for the chat template.")
    ]
    truncate: Annotated[
        StrictBool | None,
        Field(description="Whether long texts to embed or score, and Ollama's histories, are cut."),
    ]
