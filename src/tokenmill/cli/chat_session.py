"""A terminal conversation: its turns, its settings and its commands."""

import os
import textwrap
from typing import Any

from tokenmill.cli.attachments import fields_named, image_part
from tokenmill.cli.chat_model import ChatModel
from tokenmill.cli.output import explain_length_stop, notice, write_answer
from tokenmill.contracts.errors import BadRequestError, GenerationError, ServerError
from tokenmill.contracts.options import CommonOptions, GenerationOptions
from tokenmill.contracts.reply_form import ReasoningEffort
from tokenmill.frontend.validation import validate

_SETTINGS = [*CommonOptions.__annotations__, "max_tokens", "reasoning_effort"]
_SETTINGS_LINES = textwrap.fill(
    ", ".join(_SETTINGS), 80, initial_indent=" " * 17, subsequent_indent=" " * 17
)

_HELP = f"""\
/help            Show this.
/exit, !quit     Leave. So does Ctrl-D.
/reset, !next    Start a new conversation.
/image PATH      Send this picture with the next message, which may be empty.
/stats           Show the speed of the last reply.
/metrics         Show the engine's metrics.
/set k=v;k=v     Change settings; `k=` restores a default, and /set alone shows them.
{_SETTINGS_LINES}
Esc then Enter adds a line. Ctrl-C stops a reply.
"""

Turn = dict[str, Any]


class _Settings(GenerationOptions, total=False):
    reasoning_effort: ReasoningEffort | None


class ChatSession:
    def __init__(self, model: ChatModel, system: str | None, settings: dict[str, Any]) -> None:
        self._model = model
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._settings = settings
        self._turns: list[Turn] = []
        self._images: list[dict[str, Any]] = []
        self._usage: dict[str, Any] = {}

    def handle(self, line: str) -> bool:
        """Act on one entry. Returns False when the user leaves."""
        command, _, argument = line.strip().partition(" ")
        try:
            match command:
                case "" if not self._images:
                    pass
                case "/exit" | "!quit":
                    return False
                case "/reset" | "!next":
                    self._turns, self._images = [], []
                    notice("New conversation.")
                case "/help":
                    write_answer(_HELP)
                case "/image":
                    self._add_image(argument.strip())
                case "/stats":
                    self._show_stats()
                case "/metrics":
                    lines = self._model.metrics_text().splitlines(keepends=True)
                    write_answer("".join(line for line in lines if not line.startswith("#")))
                case "/set":
                    self._set(argument)
                case _ if line.startswith("/") and command[1:].isalpha():
                    notice(
                        f"{command} is not a command; see /help. "
                        "To send it as a message, put a space before it."
                    )
                case _:
                    self._reply(line)
        except (BadRequestError, GenerationError, ServerError) as error:
            notice(str(error))
        except KeyboardInterrupt:
            notice("Stopped.")
        return True

    def _reply(self, text: str) -> None:
        content = [*self._images, {"type": "text", "text": text}] if self._images else text
        self._images = []
        turns = self._fit([*self._turns, {"role": "user", "content": content}])
        pieces: list[str] = []
        finish_reason = None
        with self._model.reply(self._system + turns, **self._settings) as chunks:
            if dropped := len(self._turns) + 1 - len(turns):
                notice(
                    f"The context window is nearly full: forgetting the {dropped} oldest messages."
                )
            try:
                for chunk in chunks:
                    self._usage = chunk["usage"] or self._usage
                    for choice in chunk["choices"]:
                        pieces.append(choice["delta"]["content"])
                        write_answer(pieces[-1])
                        finish_reason = choice["finish_reason"]
            finally:
                # What the user has seen of a stopped reply stays in the conversation.
                if pieces:
                    self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]
                write_answer("\n")
        if finish_reason == "length":
            explain_length_stop(self._usage["completion_tokens"], self._settings.get("max_tokens"))

    def _add_image(self, typed: str) -> None:
        # A terminal quotes a file that is dropped onto it, or escapes its spaces.
        spellings = (typed, typed.strip("'\""), typed.replace("\\ ", " "))
        path = next(filter(os.path.isfile, map(os.path.expanduser, spellings)), None)
        if path is None:
            raise BadRequestError(f"Use /image PATH; {typed!r} is not a file.")
        image = image_part(path)
        with (
            fields_named({"messages[0].content[0]": path}),
            self._model.reply([{"role": "user", "content": [image]}], max_tokens=1),
        ):
            pass  # A request is checked before its reply starts.
        self._images.append(image)
        notice("The picture goes with your next message.")

    def _fit(self, turns: list[Turn]) -> list[Turn]:
        """Drop old exchanges until a reply has room."""
        while len(turns) > 1:
            tokens, window = self._model.measure(self._system + turns)
            if tokens + min(self._settings.get("max_tokens") or window, window // 4) <= window:
                break
            # Half at once: every drop changes the prefix, and so costs a whole prefill.
            exchanges = len(turns) // 2
            turns = turns[2 * max(1, exchanges // 2) :]
        return turns

    def _set(self, text: str) -> None:
        settings = dict(self._settings)
        for piece in filter(str.strip, text.split(";")):
            name, has_value, value = (part.strip() for part in piece.partition("="))
            if name not in _SETTINGS or not has_value:
                raise BadRequestError(f"Use /set name=value, with one of {', '.join(_SETTINGS)}.")
            try:
                settings[name] = _read_setting(name, value) if value else None
            except ValueError:
                raise BadRequestError(f"{value!r} is not a valid {name}.") from None
        validate(_Settings, settings)
        self._settings = settings
        chosen = [f"{name}={value}" for name, value in settings.items() if value is not None]
        notice("; ".join(chosen) or "All settings are the model's defaults.")

    def _show_stats(self) -> None:
        timings = self._usage.get("extra", {})

        def rate(phase: str) -> str:
            value = timings.get(f"{phase}_tokens_per_s")
            return f"{phase}: {'N/A' if value is None else f'{value:.1f}'} tok/s"

        write_answer(f"{rate('prefill')}, {rate('decode')}\n")
        if usage := self._usage:
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            write_answer(f"prompt: {usage['prompt_tokens']} tokens, {cached} from the cache\n")


def _read_setting(name: str, text: str) -> object:
    """Convert typed text to the option's type. The caller validates the result."""
    if name in ("reasoning_effort", "reasoning_budget_message"):
        return text
    if name == "early_stopping":
        return {"true": True, "false": False}.get(text.lower(), text)
    if name == "stop":
        return text.split(",")
    return int(text) if text.lstrip("+-").isdigit() else float(text)
