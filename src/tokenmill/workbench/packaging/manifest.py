"""The manifest's entries for the host, which turns text into tokens and back."""

import math
from dataclasses import asdict
from typing import Any

from tokenmill.frontend.encoder_inputs import Framing
from tokenmill.ir.weights import count_parameters
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.workbench.packaging.model import PackagedModel
from tokenmill.workbench.packaging.model_bin import embedding_size


def model_entries(model: PackagedModel) -> dict[str, Any]:
    plan = model.opened.plan
    entries = {
        "name": model.name,
        "family": model.opened.checkpoint.config["model_type"],
        "task": plan.task,
        "parameters": count_parameters(plan.weights),
        "formats": model.opened.formats,
        "vocabulary_size": plan.vocabulary_size,
        "context_window": model.context_window,
        "context_tokens": model.context_tokens,
    }
    if plan.task == "embed":
        return entries | {"embedding": _embedding(model)}
    return entries | {"chat": _chat(model), "defaults": _defaults(model)}


def _chat(model: PackagedModel) -> dict[str, Any]:
    vocabulary, options = model.opened.checkpoint.vocabulary, model.options
    variables = {**vocabulary.named_tokens, **model.defaults.get("chat_template_kwargs", {})}
    prefix = vocabulary.chat_prefix
    if model.opened.plan.chat_needs_bos:
        prefix = tuple(Framing(model.tokenizer).opening())
    template = ChatTemplate(
        vocabulary.chat_templates, variables, model.tokenizer, end_tokens=vocabulary.end_tokens
    )
    return {
        "templates": dict(vocabulary.chat_templates),
        "variables": variables,
        "prefix_tokens": list(prefix),
        "end_tokens": model.end_tokens,
        "end_strings": list(vocabulary.end_strings),
        "reasoning": asdict(template.reasoning),
        "answer": asdict(template.answer),
        "system": options.system,
        "messages": [dict(message) for message in options.messages],
        "reasoning_effort": options.reasoning_effort,
    }


def _defaults(model: PackagedModel) -> dict[str, Any]:
    defaults = dict(model.defaults)
    defaults.pop("chat_template_kwargs", None)
    biases = defaults.pop("logit_bias")
    # JSON has no infinity.
    defaults["banned_tokens"] = [token for token, bias in biases.items() if math.isinf(bias)]
    defaults["logit_bias"] = {token: bias for token, bias in biases.items() if math.isfinite(bias)}
    return defaults


def _embedding(model: PackagedModel) -> dict[str, Any]:
    plan, framing = model.opened.plan, Framing(model.tokenizer)
    assert plan.pooling is not None
    opening, (framed, _) = framing.opening(), framing.frame([[]])
    return {
        "size": embedding_size(plan),
        "normalizes": plan.pooling.normalizes,
        "pools_last": plan.pooling.mode == "last",
        "lowers_case": plan.pooling.lowers_case,
        "opening_tokens": opening,
        "closing_tokens": framed[len(opening) :],
        "prompts": dict(plan.pooling.prompts),
        "default_prompt": plan.pooling.default_prompt,
        "skips_prompt": plan.pooling.skips_prompt,
    }
