"""From a prompt and a model's `prompt_format` to a job."""

import json
import secrets

from typing_extensions import Required, TypedDict

from tokenmill.api.facts import Use
from tokenmill.catalog.sections import Prediction
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json
from tokenmill.server.models.jobs import Operation

# Stands for the prompt while the format is read as JSON, so that no prompt can break that.
_PLACE = secrets.token_hex(16)


class FormattedPrompt(TypedDict, total=False):
    prompt: Required[str]
    use_prompt_format: bool | None


Prompt = str | FormattedPrompt


def text_of(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else prompt["prompt"]


def job_of(prompt: Prompt, settings: Prediction, use: Use) -> tuple[Operation, Json]:
    """As in llm-inference, a bare string is not formatted."""
    text, format = text_of(prompt), settings.prompt_format
    if use == "caption":
        return "chat", _user_turn([{"type": "image_url", "image_url": text}])
    if (words := len(text.split())) > (settings.max_input_words or words):
        problem = f"prompt has {words} words, and max_input_words is {settings.max_input_words}."
        raise BadRequestError(problem, "prompt")
    if use in ("classify", "rerank", "embed"):
        return "embed" if use == "embed" else "classify", {"input": text}
    if isinstance(prompt, str) or prompt.get("use_prompt_format") is False:
        return "complete", {"prompt": text}
    if format is None and use == "chat":
        return "chat", _user_turn(text)
    filled = (format or "{instruction}").format(instruction=_PLACE)
    if (turns := _turns_of(filled)) is None:
        return "complete", {"prompt": filled.replace(_PLACE, text)}
    messages = [turn | {"content": turn["content"].replace(_PLACE, text)} for turn in turns]
    return "chat", {"messages": messages}


def _user_turn(content: object) -> Json:
    return {"messages": [{"role": "user", "content": content}]}


def _turns_of(text: str) -> list[Json] | None:
    try:
        turns = json.loads(text, strict=False)
    except ValueError:
        return None
    is_chat = isinstance(turns, list) and all(
        isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str)
        for turn in turns
    )
    return turns if is_chat else None
