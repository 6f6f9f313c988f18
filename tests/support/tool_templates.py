"""Small chat templates in each tool format, and what a model would write in it."""

import json

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string"},
                "days": {"$ref": "#/$defs/days"},
                "unit": {"type": "string", "enum": ["C", "F"]},
                "hourly": {"type": "boolean"},
                "tags": {"type": "array", "items": {"type": "string"}},
            },
            "required": ["city"],
            "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
CALLS = [
    ("weather", {"city": '北京 "}]) \\ 1\n', "days": 3, "hourly": True, "tags": ["a]", "b"]}),
    ("clock", {}),
    ("weather", {"city": "12", "unit": "F"}),
]


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _objects(calls, key="arguments"):
    return [_json({"name": name, key: arguments}) for name, arguments in calls]


def _python_call(name, arguments):
    values = (f"{k}={v if isinstance(v, bool) else _json(v)}" for k, v in arguments.items())
    return f"{name}({', '.join(values)})"


def _xml_call(name, arguments):
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else _json(value)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])


WRITERS = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{c}\n</tool_call>" for c in _objects(calls)),
    "qwen_xml": lambda calls: "\n".join(_xml_call(*call) for call in calls),
    "tagged_list": lambda calls: f"<tool_call>[{', '.join(_objects(calls))}]</tool_call>",
    "mistral": lambda calls: f"[TOOL_CALLS] [{', '.join(_objects(calls))}]",
    "mistral_args": lambda calls: "".join(f"[TOOL_CALLS]{n}[ARGS]{_json(a)}" for n, a in calls),
    "llama3": lambda calls: "; ".join(_objects(calls, "parameters")),
    "pythonic": lambda calls: f"[{', '.join(_python_call(*call) for call in calls)}]",
}
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"]

_FIRST, _LATER, _LAST = (
    f"{{{{ %r if {when} }}}}" for when in ("loop.first", "not loop.first", "loop.last")
)
_EACH = "{% for k, v in f.arguments.items() %}"
_HISTORY = {
    "hermes": _LATER % "\n" + "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "qwen_xml": _LATER % "\n"
    + f"<tool_call>\n<function={{{{ f.name }}}}>\n{_EACH}<parameter={{{{ k }}}}>\n"
    + "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "tagged_list": _FIRST % "<tool_call>["
    + _LATER % ", "
    + "{{ f | tojson }}"
    + _LAST % "]</tool_call>",
    "mistral": _FIRST % "[TOOL_CALLS]["
    + _LATER % ", "
    + "{{ dict(f, id=c.id) | tojson }}"
    + _LAST % "]",
    "mistral_args": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "llama3": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }',
    "pythonic": _FIRST % "["
    + _LATER % ", "
    + "{{ f.name }}("
    + _EACH
    + _LATER % ", "
    + "{{ k }}={{ v | tojson }}{% endfor %})"
    + _LAST % "]",
}


def template_for(format, calls="m.tool_calls"):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.tool_call_id }}"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        f"{{{{ m.content }}}}{{% for c in {calls} %}}{{% set f = c.function %}}{_HISTORY[format]}"
        "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:"
        "{% if opens %}<think>\n{% elif enable_thinking is false %}<think></think>\n{% endif %}"
        "{% endif %}"
    )
