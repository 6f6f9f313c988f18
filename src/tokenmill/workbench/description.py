"""What `tokenmill show` and `models inspect` tell of a model."""

from collections import Counter
from typing import Any

from tokenmill.backends.cpu.state import page_bytes
from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.ir.weights import count_parameters, unstacked
from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loading.opened import OpenedModel
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tool_formats.known import write_calls


def describe(model: OpenedModel) -> dict[str, Any]:
    plan, checkpoint = model.plan, model.checkpoint
    weights: Counter[str] = Counter()
    specs = unstacked(plan.weights)
    for name, spec in specs.items():
        for part in model.weights.parts(name) if spec.columns else ():
            weights[part.format.name] += part.rows * (spec.columns or 1)
    parameters = count_parameters(plan.weights)
    memory = WeightLayout(plan.weights, model.weights).size
    page = sum(page_bytes(group) for group in plan.state if group.kind != "recurrent")
    return {
        "path": str(model.path),
        "container": checkpoint.container,
        "scheme": checkpoint.scheme,
        "family": checkpoint.config["model_type"],
        "task": plan.task,
        "parameters": parameters,
        "weights_by_format": dict(weights.most_common()),
        "file_bytes": sum(file.stat().st_size for file in checkpoint.tensors.arrays.paths),
        "memory_bytes": memory,
        "bits_a_weight": round(8 * memory / parameters, 2),
        "cache_bytes_a_token": page // PAGE_TOKENS,
        "context_window": plan.context_window,
        "vocabulary_size": plan.vocabulary_size,
        "takes_images": plan.images is not None,
        "has_chat_template": bool(checkpoint.vocabulary.chat_templates),
        **_reply_formats(checkpoint.vocabulary),
    }


def _reply_formats(vocabulary: Vocabulary) -> dict[str, str | None]:
    """Samples of what the chat template shows, each on one line."""
    if not vocabulary.chat_templates:
        return dict.fromkeys(("tool_format", "tool_call", "reasoning"))
    template = ChatTemplate(
        vocabulary.chat_templates,
        vocabulary.named_tokens,
        Tokenizer(vocabulary.tokenizer),
        end_tokens=vocabulary.end_tokens,
    )
    call = write_calls(template.call_format, [{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
    thoughts = f"{template.reasoning.open}THOUGHTS{template.reasoning.close}"
    return {
        "tool_format": "generic" if template.own_call_format is None else "native",
        "tool_call": _one_line(call),
        "reasoning": _one_line(thoughts) if template.knows_thinking else None,
    }


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.strip())
