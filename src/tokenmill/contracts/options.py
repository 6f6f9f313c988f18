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
Positive = Annotated[int, Field(ge=1), _NUMERIC]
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
    Field(
        ge=-(2**63), lt=2**63, description="Requests with a lower number run sooner. By default, 0."
    ),
    _NUMERIC,
]


class SamplingOptions(TypedDict, total=False):
    """What shapes the distribution of the next token.

    A model's generation config may set each of these under the same name. The engine gets them
    as `SamplingParams.options`, without those that nobody has set.
    """

    temperature: Annotated[
        float | None,
        Field(
            ge=0,
            le=1e6,
            description="Divides the logits before sampling. 0 is greedy. By default, the "
            "model's, or 1.",
        ),
        _FINITE,
        _NUMERIC,
    ]
    top_p: Annotated[
        float | None,
        Field(
            ge=0,
            le=1,
            description="Samples only from the likeliest tokens whose probabilities add up to "
            "this value. By default, the model's, or off.",
        ),
        _FINITE,
        _NUMERIC,
    ]
    top_k: Annotated[
        int | None,
        Field(
            ge=-1,
            description="Samples only from this many of the likeliest tokens. 0 and -1 turn it "
            "off. By default, the model's, or off.",
        ),
        _NUMERIC,
    ]
    min_p: Annotated[
        float | None,
        Field(
            ge=0,
            le=1,
            description="Drops tokens whose probability is below this fraction of the highest. By "
            "default, the model's, or off.",
        ),
        _FINITE,
        _NUMERIC,
    ]
    typical_p: Annotated[
        float | None,
        Field(
            gt=0,
            le=1,
            description="Samples only from the most typical tokens whose probabilities add up to "
            "this value. By default, the model's, or off.",
        ),
        _FINITE,
        _NUMERIC,
    ]
    frequency_penalty: Annotated[
        float | None,
        Field(
            ge=-2,
            le=2,
            description="Subtracted from a token's logit for each time that the token occurs in "
            "the reply. By default, the model's, or 0.",
        ),
        _FINITE,
        _NUMERIC,
    ]
    presence_penalty: Annotated[
        float | None,
        Field(
            ge=-2,
            le=2,
            description="Subtracted once from the logit of each token that occurs in the reply. "
            "By default, the model's, or 0.",
        ),
        _FINITE,
        _NUMERIC,
    ]
    repetition_penalty: Annotated[
        float | None,
        Field(
            ge=1e-3,
            le=1e3,
            description="Above 1, makes the tokens of the prompt and the reply less likely. By "
            "default, the model's, or 1.",
        ),
        _FINITE,
        _NUMERIC,
    ]


class BeamOptions(TypedDict, total=False):
    """A beam search, with the names and meanings of transformers' generation config."""

    num_beams: Annotated[
        int | None,
        Field(
            ge=1,
            le=limits.MAX_BEAMS,
            description="Above 1, runs a beam search with this many beams. By default, the "
            "model's, or 1.",
        ),
        _NUMERIC,
    ]
    length_penalty: Annotated[
        float | None,
        Field(
            ge=-10,
            le=10,
            description="A beam's log probability is divided by its length to this power. By "
            "default, the model's, or 1.",
        ),
        _FINITE,
        _NUMERIC,
    ]
    early_stopping: Annotated[
        StrictBool | Literal["never"] | None,
        Field(
            description="True ends a beam search as soon as it has num_beams finished replies. By "
            "default, the model's, or false."
        ),
    ]


class CommonOptions(SamplingOptions, BeamOptions, total=False):
    """What a request and a server's defaults both take."""

    repeat_last_n: Annotated[
        int | None,
        Field(
            ge=-1,
            description="As in Ollama, all three penalties then count only this many last tokens "
            "of the prompt and the reply. -1 counts all, and 0 none.",
        ),
        _NUMERIC,
    ]
    min_tokens: Annotated[
        Count | None,
        Field(
            description="End tokens and stop strings do not end the reply before it has this many "
            "tokens. It may not exceed max_tokens. By default, the model's minimum "
            "length."
        ),
    ]
    seed: Annotated[
        Integer | None, Field(description="Makes sampling repeatable. By default, random.")
    ]
    stop: Annotated[
        Stops | None,
        Field(
            description="The reply ends before the first of these strings that it completes. A "
            "control token's spelling stops at that token. By default, the model's "
            "stop_strings."
        ),
    ]
    thinking_token_budget: Annotated[
        int | None,
        Field(
            ge=-1,
            description="Ends a chat's reasoning after this many tokens. -1 sets no limit. By "
            "default, no limit.",
        ),
        _NUMERIC,
    ]
    reasoning_budget_message: Annotated[
        BudgetMessage | None,
        Field(
            description="Text that is appended to the reasoning when thinking_token_budget cuts "
            "it off."
        ),
    ]


class TokenOptions(TypedDict, total=False):
    """What only a request takes."""

    logit_bias: Annotated[
        Mapping[int, _Bias] | None,
        Field(
            max_length=limits.MAX_LOGIT_BIASES,
            description="A bias from -100 to 100 for each token id, which is added to the token's "
            "logit.",
        ),
    ]
    ignore_eos: Annotated[
        StrictBool | None, Field(description="Keeps generating after the model's end tokens.")
    ]
    priority: Priority | None


class GenerationOptions(CommonOptions, TokenOptions, total=False):
    """All options of a request for text."""

    max_tokens: Annotated[
        Count | None,
        Field(
            description="The most tokens in each choice. By default, the model's max_new_tokens, "
            "or the rest of the context window."
        ),
    ]
    stop_token_ids: Annotated[
        list[Integer] | None,
        Field(
            max_length=limits.MAX_STOPS,
            description="Additional end tokens, which end the reply even with ignore_eos.",
        ),
    ]
    allowed_token_ids: Annotated[
        TokenIds | None,
        Field(
            description="Only these tokens are sampled, so list an end token too, or set "
            "max_tokens. It cannot be combined with tools or response_format."
        ),
    ]
    bad_words: Annotated[
        _StopList | None,
        Field(
            description="Words that the reply never contains as these tokens, with or without a "
            "leading space. It cannot be combined with tools or response_format."
        ),
    ]


@with_config(ConfigDict(extra="forbid"))
class ServedDefaults(CommonOptions, total=False):
    """What a server lays over the model's defaults, and under a request's options."""

    max_tokens: Annotated[
        int | None, Field(ge=1, description="The most tokens in each choice."), _NUMERIC
    ]
    stop_token_ids: Annotated[
        list[Count | list[Count]] | None,
        Field(description="Token ids, or lists of ids, whose text is added to the stop strings."),
    ]
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, Field(description="Variables for the chat template.")
    ]
    truncate: Annotated[
        StrictBool | None,
        Field(
            description="Whether inputs that exceed the context window are truncated instead of "
            "refused. It applies to texts to embed or score, and to Ollama's chats."
        ),
    ]
