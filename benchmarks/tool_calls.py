"""Counts the right tool calls that tokenmill and llama.cpp return from the same GGUF file.

A model wrote the prompts and labelled their calls. Decoding is greedy, with `tool_choice: "auto"`.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import httpx

from benchmarks import llama_cpp, tables
from benchmarks.servers import Server, serving
from tokenmill.loaders.sources.locate import locate

Call = tuple[str, Any]
ENGINES = ["tokenmill", "llama.cpp"]
WINDOW = 4096
STREAMS = 8
TEXT = {"type": "string"}


def _tool(name: str, description: str, required: list[str], **properties: object) -> object:
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool(
        "get_weather",
        "Get the current weather in a city.",
        ["city"],
        city=TEXT,
        unit={"type": "string", "enum": ["celsius", "fahrenheit"]},
    ),
    _tool(
        "read_file",
        "Read a file, or `limit` lines of it from line `offset`.",
        ["path"],
        path=TEXT,
        offset={"type": "integer"},
        limit={"type": "integer"},
    ),
    _tool("run_shell", "Run a shell command.", ["command"], command=TEXT),
    _tool(
        "set_light",
        "Switch a room's light on or off.",
        ["room", "on"],
        room=TEXT,
        on={"type": "boolean"},
    ),
    _tool(
        "add_to_list",
        "Add items to the shopping list.",
        ["items"],
        items={"type": "array", "items": TEXT},
    ),
]
# For each tool, prompts with the arguments of their one right call.
CASES: dict[str, dict[str, dict[str, object]]] = {
    "get_weather": {
        "What is the weather in Oslo?": {"city": "Oslo"},
        "Is it raining in Lima right now?": {"city": "Lima"},
        "How warm is Cairo, in Fahrenheit?": {"city": "Cairo", "unit": "fahrenheit"},
        "In Celsius, please: the weather in Perth.": {"city": "Perth", "unit": "celsius"},
        "Do I need a coat in São Paulo today?": {"city": "São Paulo"},
        "Wie ist das Wetter in Hamburg?": {"city": "Hamburg"},
    },
    "read_file": {
        "Show me README.md.": {"path": "README.md"},
        "What is in /etc/hosts?": {"path": "/etc/hosts"},
        'Read the file "my notes.txt".': {"path": "my notes.txt"},
        "Read 20 lines of app.py from line 100.": {"path": "app.py", "offset": 100, "limit": 20},
        "Read log.txt with limit 5 and offset 40.": {"path": "log.txt", "offset": 40, "limit": 5},
        "Read src/main.rs from line 12 on.": {"path": "src/main.rs", "offset": 12},
    },
    "run_shell": {
        "Run git status.": {"command": "git status"},
        "Run `ls -la /tmp`.": {"command": "ls -la /tmp"},
        'Run this: echo "hi there"': {"command": 'echo "hi there"'},
        "Execute `ps aux | wc -l` for me.": {"command": "ps aux | wc -l"},
        "Start the tests with `pytest -q`.": {"command": "pytest -q"},
        "Run `awk '{print $1}' a.txt`.": {"command": "awk '{print $1}' a.txt"},
    },
    "set_light": {
        "Turn on the kitchen light.": {"room": "kitchen", "on": True},
        "Switch off the light in the garage.": {"room": "garage", "on": False},
        "It is too dark in the office.": {"room": "office", "on": True},
        "Lights out in the bedroom.": {"room": "bedroom", "on": False},
        "I left the attic light on. Fix that.": {"room": "attic", "on": False},
        "Light up the cellar, please.": {"room": "cellar", "on": True},
    },
    "add_to_list": {
        "Add milk to my shopping list.": {"items": ["milk"]},
        "Put eggs and flour on the list.": {"items": ["eggs", "flour"]},
        "We need to buy rice, beans and salt.": {"items": ["rice", "beans", "salt"]},
        "We are out of olive oil. Put it on the list.": {"items": ["olive oil"]},
        "Add tea to the list, but not coffee.": {"items": ["tea"]},
        "Shopping list: add jalapeños and limes.": {"items": ["jalapeños", "limes"]},
    },
}


def is_right(calls: list[Call], name: str, arguments: dict[str, object]) -> bool:
    """Letter case is free, and so is the weather's unit where the prompt names none."""
    if len(calls) != 1 or calls[0][0] != name or not isinstance(calls[0][1], dict):
        return False
    given = {key: value for key, value in calls[0][1].items() if key != "unit" or key in arguments}
    return _canonical(given) == _canonical(arguments)


def _canonical(arguments: dict[str, object]) -> str:
    return json.dumps(arguments, sort_keys=True, ensure_ascii=False).lower()


def returned_calls(message: dict[str, Any]) -> list[Call]:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return [(function["name"], _leading_json(function["arguments"])) for function in functions]


def calls_in_text(message: dict[str, Any]) -> list[Call]:
    """A call that the server left in the content shows a fault of its parser, not of the model."""
    _, brace, rest = (message.get("content") or "").partition("{")
    call = _leading_json(brace + rest)
    return [(call.get("name", ""), call.get("arguments"))] if isinstance(call, dict) else []


def _leading_json(text: str) -> Any:
    try:
        return json.JSONDecoder().raw_decode(text.lstrip())[0]
    except json.JSONDecodeError:
        return None


def ask(server: Server, prompt: str, thinking: bool) -> dict[str, Any]:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "tools": TOOLS,
        "tool_choice": "auto",
        "temperature": 0,
        "max_tokens": 1024 if thinking else 64,
        "chat_template_kwargs": {"enable_thinking": thinking},
    }
    url = server.url.join("/v1/chat/completions")
    reply = httpx.post(url, json=body, timeout=None, trust_env=False)
    if reply.is_error:
        return {"error": reply.text}
    message: dict[str, Any] = reply.json()["choices"][0]["message"]
    return message


def report(engine: str, server: Server, thinking: bool, count: int | None) -> None:
    cases = [(prompt, name, CASES[name][prompt]) for name in CASES for prompt in CASES[name]]
    cases = cases[:count]
    right = left_in_text = 0
    with ThreadPoolExecutor(STREAMS) as pool:
        # The first request runs alone, so that the others find the tools in the prefix cache.
        replies = [pool.submit(ask, server, cases[0][0], thinking)]
        wait(replies)
        replies += [pool.submit(ask, server, prompt, thinking) for prompt, _, _ in cases[1:]]
        for (prompt, name, arguments), reply in zip(cases, replies, strict=True):
            message = reply.result()
            if is_right(returned_calls(message), name, arguments):
                right += 1
            else:
                left_in_text += is_right(calls_in_text(message), name, arguments)
                print(f"  wrong: {prompt} -> {message}", file=sys.stderr)
    tables.row(engine, len(cases), right, left_in_text)


def command(engine: str, file: Path, llama_server: Path | None) -> list[object]:
    if engine == "tokenmill":
        return [sys.executable, "-m", "tokenmill", "serve", file, "--max-num-sequence", STREAMS]
    # One slot, since each would read the shared prefix again.
    options = ["--jinja", "--ctx-size", WINDOW, "--parallel", 1, "--host", "127.0.0.1"]
    return [llama_server or llama_cpp.tool("llama-server"), "--model", file, *options]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="a GGUF file; SmolLM3-3B at Q4_K_M by default")
    parser.add_argument("--prompts", type=int, help="only the first so many")
    parser.add_argument("--only", choices=ENGINES)
    parser.add_argument("--thinking", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--llama-server", type=Path, help="a built one, to save building it")
    options = parser.parse_args()
    file = options.file or llama_cpp.make_gguf(locate("HuggingFaceTB/SmolLM3-3B"), "Q4_K_M")
    if not options.llama_server:
        tables.peer("llama.cpp", llama_cpp.DESCRIPTION)
    tables.header(
        "Server", "Prompts", "Right calls returned", "Right calls left unparsed in the text"
    )
    for engine in [options.only] if options.only else ENGINES:
        arguments = command(engine, file, options.llama_server)
        with serving([*arguments, "--threads", options.threads], {}) as server:
            report(engine, server, options.thinking, options.prompts)


if __name__ == "__main__":
    main()
