"""Finds a checkpoint's family by its `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config, Wishes
from tokenmill.models.families import (
    baichuan,
    bart,
    bert,
    bloom,
    gemma,
    glm,
    gpt2,
    gpt_neox,
    idefics3,
    internlm2,
    llama,
    llava,
    mixtral,
    olmo2,
    opt,
    phi,
    qwen,
    qwen3_next,
    rwkv,
    stablelm,
    starcoder2,
    t5,
)

Family = Callable[[Config], ModelPlan]

_DECODERS: dict[str, Family] = {
    "baichuan": baichuan.plan,
    "bloom": bloom.plan,
    "chatglm": glm.plan_chat,
    "gemma": gemma.plan_first,
    "gemma2": gemma.plan_second,
    **dict.fromkeys(("gemma3", "gemma3_text"), gemma.plan_third),
    **dict.fromkeys(("glm", "glm4"), glm.plan),
    "gpt2": gpt2.plan,
    "gpt_bigcode": gpt2.plan_bigcode,
    "gpt_neox": gpt_neox.plan,
    "internlm": llama.plan_internlm,
    "internlm2": internlm2.plan,
    "llama": llama.plan,
    "mistral": llama.plan_mistral,
    "mixtral": mixtral.plan,
    "olmo2": olmo2.plan,
    "opt": opt.plan,
    "orion": llama.plan_orion,
    "phi": phi.plan_second,
    "phi3": phi.plan_third,
    "qwen": qwen.plan_first,
    **dict.fromkeys(("qwen2", "qwen2_moe"), qwen.plan_second),
    **dict.fromkeys(("qwen3", "qwen3_moe"), qwen.plan_third),
    **dict.fromkeys(
        ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        qwen3_next.plan,
    ),
    "rwkv5": rwkv.plan_fifth,
    "rwkv6": rwkv.plan_sixth,
    "stablelm": stablelm.plan,
    "starcoder2": starcoder2.plan,
}


def _plan_among(families: Mapping[str, Family], config: Config) -> ModelPlan:
    return families[config.choice("model_type", tuple(families))](config)


def _plan_text(config: Config) -> ModelPlan:
    # Gemma scales its embeddings, which an image's rows must not be.
    return _plan_among({k: v for k, v in _DECODERS.items() if not k.startswith("gemma")}, config)


FAMILIES: dict[str, Family] = {
    **_DECODERS,
    "bart": bart.plan,
    "bert": bert.plan,
    "distilbert": bert.plan_distilled,
    **dict.fromkeys(("idefics3", "smolvlm"), lambda config: idefics3.plan(config, _plan_text)),
    "llava": lambda config: llava.plan(config, _plan_text),
    **dict.fromkeys(("roberta", "xlm-roberta"), bert.plan_roberta),
    "t5": t5.plan,
}


_OTHER_HEADS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), ("ForCausalLM", "LMHeadModel")),
    **dict.fromkeys(("bart", "t5"), ("ForCausalLM", "ForSequenceClassification", "EncoderModel")),
}


def plan_model(
    values: Mapping[str, Any], origin: str = "config.json", wishes: Wishes | None = None
) -> ModelPlan:
    return _plan_among(FAMILIES, Config(values, origin, wishes))


def is_native(values: Mapping[str, Any]) -> bool:
    """A config without a `model_type` counts, so that planning it says what is wrong."""
    family = values.get("model_type")
    if not isinstance(family, str):
        return True
    heads = ("ForQuestionAnswering", "ForTokenClassification", "ForMultipleChoice")
    return family in FAMILIES and not any(
        map(Config(values).is_architecture, heads + _OTHER_HEADS.get(family, ()))
    )
