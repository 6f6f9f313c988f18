"""The formats that a template's sample turns do not show."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenmill.contracts.reply_form import CallFormat, KeywordFormat, Slot
from tokenmill.text.marker_patterns import ID, KEY, NAME, units

_OBJECT = '{"name": "'
_HEAD = f'{NAME}", "arguments": '


def _marked(start: str, separator: str, end: str, head: str = _HEAD) -> CallFormat:
    return CallFormat((start,), (head,), (end,), (separator,), starts_after_text=(start,))


def _json_list(opening: str, closing: str = "") -> CallFormat:
    return _marked(f"{opening}[{_OBJECT}", f"}}, {_OBJECT}", f"}}]{closing}")


_TAGGED_LIST = _json_list("<tool_call>", "</tool_call>")
GENERIC = replace(_TAGGED_LIST, ends_reply=True)
"""The format that our own prompt asks for, where a template knows no tools.

A model that was not trained on tools still knows when to close a list, whereas it would repeat
separately tagged calls without end. After the list it would ramble, or write the list again.
"""

_OBJECTS = (_OBJECT, '{"type": "function", "name": "')
BARE_JSON = CallFormat(
    starts=(*_OBJECTS, *(f"<|python_tag|>{start}" for start in _OBJECTS)),
    heads=(f'{NAME}", "parameters": ', _HEAD),
    ends=("}",),
    separators=tuple(f"}}{gap}{start}" for gap in ("; ", "\n") for start in _OBJECTS),
)
"""Llama 3's format, with the layouts that the models use. Other models fall into it by mistake."""
BARE_OPENINGS = [units(_OBJECT + head) for head in BARE_JSON.heads]


def bare_json_beside(format: CallFormat) -> CallFormat:
    """A model that forgot its opening marker may still write the rest of its own format."""
    is_object = format.keywords is None and format.heads[0] in BARE_JSON.heads
    ends, separators = (format.ends, format.separators) if is_object else ((), ())
    return replace(
        BARE_JSON,
        starts=_OBJECTS,
        ends=(*ends, *BARE_JSON.ends),
        separators=(*separators, *BARE_JSON.separators),
    )


# gpt-oss names the recipient before or after the channel, but its template shows only one order.
# https://cookbook.openai.com/articles/openai-harmony
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_RECIPIENTS = (
    " to=functions.",
    "<|channel|>commentary to=functions.",
    "<|channel|>analysis to=functions.",
)
_CONTENT_TYPES = (" json", " <|constrain|>json", " code", "")
CHANNELS = CallFormat(
    starts=_RECIPIENTS,
    heads=tuple(
        f"{NAME}{channel}{content_type}<|message|>"
        for channel in ("<|channel|>commentary", "")
        for content_type in _CONTENT_TYPES
    ),
    ends=("",),
    separators=tuple(_NEXT_MESSAGE + start for start in _RECIPIENTS),
    starts_after_text=tuple(_NEXT_MESSAGE + start for start in _RECIPIENTS),
)
CHANNEL_ANSWERS = (
    "<|channel|>final<|message|>",
    "<|channel|>final <|constrain|>json<|message|>",
    "<|channel|>commentary<|message|>",
)

RESPONSE_TAGS = ("<response>", "</response>")
"""Granite 3's system text asks for these around an answer that follows thoughts."""

_HERMES = _marked(
    f"<tool_call>\n{_OBJECT}", f"}}\n</tool_call>\n<tool_call>\n{_OBJECT}", "}\n</tool_call>"
)
_LFM2 = replace(
    _marked("<|tool_call_start|>[", "), ", ")]<|tool_call_end|>", f"{NAME}("),
    keywords=KeywordFormat((Slot(f"{KEY}="),), separator=", ", quote="'"),
)
_BY_WORDING = {
    "<tool_call>[": _TAGGED_LIST,
    "<tool_call>": _HERMES,  # SmolLM3
    "<|tool_call|>": _json_list("<|tool_call|>"),  # Granite 3
    "List of tools:": _LFM2,
}


def named_in(prompt: str) -> CallFormat | None:
    """The format of a template that lists tools, but leaves earlier calls to the content."""
    return next((format for words, format in _BY_WORDING.items() if words in prompt), None)


def write_calls(format: CallFormat, calls: Sequence[Mapping[str, Any]]) -> str:
    """Calls, each with a `name` and `arguments`, as the model would write them."""
    text = ""
    for number, call in enumerate(calls):
        lead = (format.separators or format.starts)[0] if number else format.starts[0]
        head = (lead + format.heads[0]).replace(ID, str(number)).replace(NAME, call["name"])
        text += head + _write_arguments(format.keywords, call["arguments"])
    return text + format.ends[0].replace(ID, str(len(calls) - 1))


def _write_arguments(keywords: KeywordFormat | None, arguments: Mapping[str, Any]) -> str:
    if keywords is None:
        return json.dumps(arguments, ensure_ascii=False)
    written = []
    for key, value in arguments.items():
        slot, text = keywords.values[0], json.dumps(value, ensure_ascii=False)
        if keywords.text is not None and isinstance(value, str):
            slot, text = keywords.text, value
        elif len(keywords.quote) > 1 and isinstance(value, str):
            text = keywords.quote + value + keywords.quote
        elif keywords.quote == "'" and not isinstance(value, str):
            text = repr(value)
        written.append(slot.open.replace(KEY, key) + text + slot.close.replace(KEY, key))
    return keywords.separator.join(written)
