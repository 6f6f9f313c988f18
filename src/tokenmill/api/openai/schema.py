"""The arguments of the Python calls, which are also the bodies of the server's OpenAI routes.

None always means the default. `contracts/options.py` declares the sampling options.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    Tag,
    WrapValidator,
    with_config,
)
from typing_extensions import Required, TypedDict

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.options import (
    PLAIN_IDS,
    Count,
    GenerationOptions,
    Integer,
    NumChoices,
    Positive,
    Priority,
    TokenIds,
    TopLogprobs,
)
from tokenmill.frontend.fields import (
    CalledFunction,
    FunctionCall,
    FunctionDefinition,
    ImageDetail,
    ReasoningEffort,
    RequestId,
    ResponseFormat,
    ToolName,
)
from tokenmill.frontend.validation import validate
from tokenmill.text.messages import Role

Body = TypeVar("Body")


def parse(kind: type[Body], arguments: Mapping[str, Any]) -> Body:
    """Check and convert. Keys in `extra_body` count as arguments, and unknown ones are errors."""
    arguments = with_extra_body(arguments)
    for name in arguments:
        if name not in kind.__annotations__:
            raise BadRequestError.at(name, " is not a known argument.")
    return validate(kind, arguments)


def with_extra_body(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    extra = arguments.get("extra_body")
    if not isinstance(extra, Mapping):
        return arguments
    return without_debug_config({**arguments, **extra})


def without_debug_config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """MLC LLM's clients send `ignore_eos` within `debug_config`, whose other keys are refused."""
    plain = dict(arguments)
    debug = plain.pop("debug_config", None) or {}
    if not isinstance(debug, Mapping):
        raise BadRequestError.at("debug_config", " must be an object.")
    harmless = {"grammar_execution_mode": "jump_forward"}
    for name, value in debug.items():
        if name == "ignore_eos":
            plain[name] = value
        elif value and value != harmless.get(name):
            raise BadRequestError.at("debug_config", f".{name} is not supported.")
    return plain


# Messages


class TextPart(TypedDict):
    type: Literal["text", "input_text", "output_text"]
    text: str


class ImageUrl(TypedDict, total=False):
    url: Required[str]
    detail: ImageDetail | None


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


class ThinkingPart(TypedDict):
    type: Literal["thinking"]
    thinking: str


class File(TypedDict, total=False):
    filename: str | None
    file_data: str | None


class FilePart(TypedDict):
    type: Literal["file"]
    file: File


def _text_or_part(value: object, validate: Callable[[object], object]) -> object:
    """vLLM takes a string for a part of text. It stays a string, which takes far less memory."""
    return value if isinstance(value, str) else validate(value)


Part = TextPart | ImagePart | RefusalPart | ThinkingPart | FilePart
_AnyPart = Annotated[Part, Field(discriminator="type"), WrapValidator(_text_or_part)]


def _tool_kind(value: object) -> str:
    is_custom = isinstance(value, Mapping) and value.get("type") == "custom"
    return "custom tool" if is_custom else "function tool"


class CalledCustom(TypedDict):
    name: str
    input: str


class CustomCall(TypedDict, total=False):
    id: str | None
    custom: Required[CalledCustom]


CallParam = Annotated[
    Annotated[FunctionCall, Tag("function tool")] | Annotated[CustomCall, Tag("custom tool")],
    Discriminator(_tool_kind),
]


@with_config(ConfigDict(extra="allow"))
class MessageParam(TypedDict, total=False):
    role: Required[Literal[Role, "function"]]
    content: list[_AnyPart] | str | None
    refusal: str | None
    reasoning_content: str | None
    reasoning: str | None
    tool_calls: list[CallParam] | None
    function_call: CalledFunction | None
    tool_call_id: str | None


def _as_mapping(value: object) -> object:
    """Lets a reply's message go back into the history as it is."""
    return value.model_dump() if isinstance(value, BaseModel) else value


def _require_content(message: MessageParam) -> MessageParam:
    if "content" not in message and message["role"] != "assistant":
        raise ValueError(f"a {message['role']} message needs content")
    return message


Conversation = Annotated[
    list[Annotated[MessageParam, BeforeValidator(_as_mapping), AfterValidator(_require_content)]],
    Field(min_length=1, max_length=limits.MAX_MESSAGES),
]
Messages = Sequence[Mapping[str, Any] | BaseModel]
"""What a Python caller may pass for a `Conversation`."""


# Tools


class FunctionTool(TypedDict, total=False):
    type: Literal["function"]
    function: Required[FunctionDefinition]


class CustomGrammar(TypedDict, total=False):
    definition: Required[str]
    syntax: str | None


class CustomFormat(TypedDict, total=False):
    grammar: CustomGrammar | None


class CustomDefinition(TypedDict, total=False):
    name: Required[ToolName]
    description: str | None
    format: CustomFormat | None


class CustomTool(TypedDict):
    type: Literal["custom"]
    custom: CustomDefinition


ToolParam = Annotated[
    Annotated[FunctionTool, Tag("function tool")] | Annotated[CustomTool, Tag("custom tool")],
    Discriminator(_tool_kind),
]


class FunctionName(TypedDict):
    name: str


class NamedFunction(TypedDict, total=False):
    type: Literal["function"]
    function: Required[FunctionName]


class NamedCustom(TypedDict):
    type: Literal["custom"]
    custom: FunctionName


NamedTool = NamedFunction | NamedCustom


class AllowedTools(TypedDict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(min_length=1)]


class AllowedToolsChoice(TypedDict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


Tools = Annotated[list[ToolParam], Field(max_length=limits.MAX_TOOLS)]
ToolChoiceParam = Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice


# Chat completions and plain completions


@with_config(ConfigDict(extra="forbid"))
class StreamOptions(TypedDict, total=False):
    include_usage: StrictBool | None


class RequestOptions(GenerationOptions, total=False):
    """What both kinds of completions take."""

    model: Annotated[
        str | None,
        Field(
            description="The model to use. In Python it chooses a LoRA adapter, and an engine "
            "without adapters only echoes it."
        ),
    ]
    n: Annotated[
        NumChoices | None,
        Field(
            description="The number of choices. They share the prompt's KV cache. By default, 1."
        ),
    ]
    prompt_logprobs: Annotated[
        TopLogprobs | None,
        Field(
            description="Returns the log probability of each prompt token, with this many "
            "alternatives, in the choice's prompt_logprobs. The prefix cache is not "
            "read."
        ),
    ]
    stream_options: Annotated[
        StreamOptions | None,
        Field(
            description='With `{"include_usage": true}`, a stream ends with a chunk that has the '
            "usage and no choices."
        ),
    ]
    response_format: Annotated[
        ResponseFormat | None,
        Field(
            description="Constrains the reply to JSON, a JSON Schema, a regular expression, a "
            "list of choices or a grammar."
        ),
    ]
    cache_salt: Annotated[
        str | None, Field(description="Only requests with the same salt share cached prefixes.")
    ]
    user: Annotated[
        str | None, Field(description="Accepted for OpenAI's clients. It has no effect.")
    ]
    request_id: Annotated[
        RequestId | None,
        Field(description="The id of the reply, which abort() takes. By default, random."),
    ]
    skip_special_tokens: Annotated[
        StrictBool | None,
        Field(
            description="With false, control tokens are spelled out in the reply, except the "
            "token that ends it. By default, true."
        ),
    ]
    include_stop_str_in_output: Annotated[
        StrictBool | None, Field(description="Keeps the stop string at the end of the reply.")
    ]
    truncate_prompt_tokens: Annotated[
        Positive | Literal[-1] | None,
        Field(
            description="Truncates the prompt to this many tokens. -1 keeps as many as leave room "
            "for max_tokens. A prompt with images cannot be cut."
        ),
    ]
    truncation_side: Annotated[
        Literal["left", "right"] | None,
        Field(
            description="The end of the prompt from which truncate_prompt_tokens removes tokens. "
            "By default, left."
        ),
    ]
    extra_body: Annotated[
        Mapping[str, Any] | None,
        Field(
            description="More options, as OpenAI's Python client passes them. Its keys count as "
            "options."
        ),
    ]


class TemplateOptions(TypedDict, total=False):
    """What shapes a chat's prompt, beside its messages."""

    tools: Annotated[
        Tools | None,
        Field(
            description="The tools that the model may call: functions, or custom tools that take "
            "free text."
        ),
    ]
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, Field(description="Variables for the chat template.")
    ]
    continue_final_message: Annotated[
        StrictBool | None,
        Field(
            description="The reply continues the last message, which must be the assistant's. It "
            "cannot be combined with response_format."
        ),
    ]


class ChatOptions(RequestOptions, TemplateOptions, total=False):
    max_completion_tokens: Annotated[
        Count | None, Field(description="OpenAI's newer name for max_tokens.")
    ]
    logprobs: Annotated[
        StrictBool | None,
        Field(description="Returns the log probability of each token of the reply."),
    ]
    top_logprobs: Annotated[
        TopLogprobs | None,
        Field(
            description="With logprobs, also returns this many of the likeliest tokens at each "
            "position."
        ),
    ]
    tool_choice: Annotated[
        ToolChoiceParam | None,
        Field(
            description="Whether the model must call a tool, and which tools it may call. By "
            "default, auto."
        ),
    ]
    reasoning_effort: Annotated[
        ReasoningEffort | None,
        Field(description="How much a reasoning model thinks. By default, the model's setting."),
    ]
    parallel_tool_calls: Annotated[
        StrictBool | None,
        Field(description="With false, a reply has at most one tool call. By default, true."),
    ]
    include_reasoning: Annotated[
        StrictBool | None,
        Field(description="With false, the reasoning is left out of the reply. By default, true."),
    ]
    functions: Annotated[
        Annotated[list[FunctionDefinition], Field(max_length=limits.MAX_TOOLS)] | None,
        Field(description="OpenAI's older form of tools. The reply then has one function_call."),
    ]
    function_call: Annotated[
        Literal["none", "auto"] | FunctionName | None,
        Field(description="OpenAI's older form of tool_choice."),
    ]


class ChatBody(ChatOptions, total=False):
    messages: Required[Annotated[Conversation, Field(description="The conversation so far.")]]
    stream: Annotated[
        StrictBool | None, Field(description="Sends the reply in chunks as it is generated.")
    ]


class CompletionOptions(RequestOptions, total=False):
    logprobs: Annotated[
        TopLogprobs | None,
        Field(
            description="Returns the log probability of each token, with this many of the "
            "likeliest alternatives."
        ),
    ]
    echo: Annotated[
        StrictBool | None,
        Field(description="Puts the prompt, with its log probabilities, before the reply."),
    ]
    add_special_tokens: Annotated[
        StrictBool | None,
        Field(
            description="With false, the tokenizer adds no special tokens, such as BOS, to a "
            "text. By default, true."
        ),
    ]
    suffix: Annotated[
        str | None,
        Field(description="The text after the reply. A code model then fills in the middle."),
    ]
    best_of: Annotated[
        Literal[1] | None,
        Field(description="Accepted for OpenAI's clients, and only with the value 1."),
    ]


PromptParam = str | TokenIds | list[str] | list[TokenIds]


class CompletionBody(CompletionOptions, total=False):
    prompt: Required[
        Annotated[
            PromptParam,
            Field(description="A text or a list of token ids, or a list of several such prompts."),
        ]
    ]
    stream: Annotated[
        StrictBool | None, Field(description="Sends the reply in chunks as it is generated.")
    ]


# Embedding, reranking and classifying

_SEVERAL = Field(min_length=1, max_length=limits.MAX_INPUTS)


class PoolingOptions(TypedDict, total=False):
    model: Annotated[str | None, Field(description="The model to use.")]
    truncate: Annotated[
        StrictBool | None,
        Field(
            description="Truncates an input that exceeds the context window instead of refusing "
            "it. By default, true on the rerank routes, and otherwise false."
        ),
    ]
    priority: Priority | None
    user: Annotated[
        str | None, Field(description="Accepted for OpenAI's clients. It has no effect.")
    ]


class EmbeddingOptions(PoolingOptions, total=False):
    encoding_format: Annotated[
        Literal["float", "base64"] | None,
        Field(description="How vectors are encoded in the reply. By default, float."),
    ]
    dimensions: Annotated[
        Positive | None,
        Field(description="Cuts each vector to this many dimensions, and normalizes it again."),
    ]
    prompt_name: Annotated[
        str | None,
        Field(
            description="The name of one of the model's sentence-transformers prompts, which is "
            "put before each text."
        ),
    ]


EmbeddingInput = (
    str
    | Annotated[list[str], _SEVERAL]
    | Annotated[list[TokenIds], _SEVERAL]
    | Annotated[list[Integer], Field(min_length=1), PLAIN_IDS]
)


class EmbeddingBody(EmbeddingOptions, total=False):
    input: Required[
        Annotated[
            EmbeddingInput,
            Field(description="A text or a list of token ids, or a list of several such inputs."),
        ]
    ]


class Document(TypedDict):
    text: str


class RerankOptions(PoolingOptions, total=False):
    top_n: Annotated[
        Positive | None,
        Field(description="Returns only this many of the best documents. By default, all."),
    ]
    return_documents: Annotated[
        StrictBool | None,
        Field(description="Includes each document's text in the result. By default, true."),
    ]
    max_tokens_per_doc: Annotated[
        Positive | None, Field(description="Truncates each document to this many tokens.")
    ]
    raw_scores: Annotated[
        StrictBool | None, Field(description="Returns logits instead of probabilities.")
    ]


class RerankBody(RerankOptions, total=False):
    query: Required[
        Annotated[str, Field(description="The query against which the documents are ranked.")]
    ]
    documents: Required[
        Annotated[
            Annotated[list[str | Document], _SEVERAL], Field(description="The texts to rank.")
        ]
    ]


class ClassifyOptions(PoolingOptions, total=False):
    raw_scores: Annotated[
        StrictBool | None, Field(description="Returns logits instead of probabilities.")
    ]


ClassifyInput = str | Annotated[list[str | tuple[str, str]], _SEVERAL]


class ClassifyBody(ClassifyOptions, total=False):
    input: Required[
        Annotated[
            ClassifyInput, Field(description="A text, or a list of texts or of pairs of texts.")
        ]
    ]


class EncodeOptions(ClassifyOptions, total=False):
    encoding_format: Annotated[
        Literal["float", "base64"] | None,
        Field(description="How vectors are encoded in the reply. By default, float."),
    ]
    prompt_name: Annotated[
        str | None,
        Field(
            description="The name of one of the model's sentence-transformers prompts, which is "
            "put before each text."
        ),
    ]


EncodeInput = str | Annotated[list[str], _SEVERAL]


class EncodeBody(EncodeOptions, total=False):
    input: Required[Annotated[EncodeInput, Field(description="A text or a list of texts.")]]
