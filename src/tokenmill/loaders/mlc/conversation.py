"""MLC's conversation templates, written as the chat templates that everything else uses."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

_PROGRAM = """\
{%- set has_system = messages and messages[0].role == "system" -%}
{%- set system = messages[0].content if has_system else form.system_message -%}
{%- set opening = form.system_template.replace("{system_message}", system) -%}
{%- set turns = form.messages + (messages[1:] if has_system else messages) -%}
{%- set last = namespace(user=-1) -%}
{%- for turn in turns if form.strip_reasoning_in_history -%}
  {%- if turn.role == "user" -%}{%- set last.user = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{{- opening -}}
{%- for turn in turns -%}
  {%- if turn.role not in form.roles -%}
    {{- raise_exception("it has no role " + turn.role + " at this place") -}}
  {%- endif -%}
  {%- if not (loop.first and opening and not form.add_role_after_system_message) -%}
    {{- form.roles[turn.role] + form.role_content_sep -}}
  {%- endif -%}
  {%- set text = turn.content -%}
  {%- if turn.role == "assistant" and loop.index0 < last.user and "</think>" in text -%}
    {%- set text = text.split("</think>")[-1].lstrip("\\n") -%}
  {%- endif -%}
  {%- set placeholder = "{" + turn.role + "_message}" -%}
  {{- form.role_templates.get(turn.role, placeholder).replace(placeholder, text) -}}
  {{- form.seps[-1] if turn.role == "assistant" else form.seps[0] -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- form.roles["assistant"] + form.role_empty_sep -}}{%- endif -%}
"""
_TOOLS_PLACEHOLDER = "{function_string}"


class Conversation(BaseModel):
    model_config = ConfigDict(defer_build=True)

    system_template: str = "{system_message}"
    system_message: str = ""
    system_prefix_token_ids: list[int] | None = None
    add_role_after_system_message: bool = True
    roles: dict[str, str]
    role_templates: dict[str, str] = {}
    messages: list[tuple[str, str]] = []
    seps: Annotated[list[str], Field(min_length=1, max_length=2)]
    role_content_sep: str = ""
    role_empty_sep: str = ""
    stop_str: list[str] = []
    stop_token_ids: list[int] = []
    strip_reasoning_in_history: bool = False

    def as_jinja(self) -> str:
        form: dict[str, Any] = self.model_dump(
            exclude={"system_prefix_token_ids", "stop_str", "stop_token_ids"}
        )
        form["messages"] = [{"role": role, "content": text} for role, text in self.messages]
        # This JSON is valid Jinja too. Tools reach the prompt by the generic wording.
        data = json.dumps(form, ensure_ascii=False).replace(_TOOLS_PLACEHOLDER, "")
        return f"{{%- set form = {data} -%}}\n{_PROGRAM}"
