"""For each of MLC LLM's model types, how its folders differ from the family's safetensors.

MLC joins the query, key and value projections, joins a gate with its values, and stacks experts.
The store knows those by their names, so a layout holds only what is left.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.naming import NOTHING, Naming, Pick
from tokenmill.ir.plan import Pooling

Config = dict[str, Any]

_SHARED_ALIASES = {
    r"\.(c_attn|wqkv_pack|Wqkv|qkv)\.": ".qkv_proj.",
    r"\.(moe_gate_up_proj|e1_e3)(\.weight$|(?=\.))": ".experts.gate_up_proj",
    r"\.(moe_down_proj|e2)(\.weight$|(?=\.))": ".experts.down_proj",
}


@dataclass(frozen=True)
class MlcLayout:
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Patterns and replacements that bring MLC's tensor names to those of the safetensors."""
    ignored: tuple[str, ...] = ()
    config: Callable[[Config], Config] = lambda config: {}
    """Takes the config under transformers' keys, and returns further entries."""
    has_sliding_window: bool = False
    has_one_added: bool = False
    """Whether the norms' weights already hold the 1 that the safetensors leave out."""
    has_up_first: bool = False
    """Whether the gate comes second in gate_up_proj."""
    keeps_transposes: bool = False
    pooling: Pooling | None = None

    def naming(self, family: Naming) -> Naming:
        """MLC keeps a fused tensor's parts whole, and matrices as [outputs, inputs]."""
        fusions = {
            part: (stored.replace("c_attn", "qkv_proj").replace("Wqkv", "qkv_proj"), pick)
            for part, (stored, pick) in family.fusions.items()
        }
        for part, (stored, pick) in fusions.items():
            if stored in ("query_key_value", "wqkv"):
                groups = pick.total // pick.stride
                whole = Pick(pick.first * groups, pick.run * groups, pick.total, pick.total)
                fusions[part] = stored, whole
        return replace(
            family.extended({**self.aliases, **_SHARED_ALIASES}, self.ignored),
            fusions=fusions,
            adds_one=NOTHING if self.has_one_added else family.adds_one,
            transposed=family.transposed if self.keeps_transposes else NOTHING,
        )


def _phi(aliases: Mapping[str, str]) -> dict[str, str]:
    """MLC keeps the names of the first Phi for all the later ones."""
    return {
        r"^(transformer|model)\.embd\.": "model.embed_tokens.",
        r"^(transformer|model)\.h\.": "model.layers.",
        r"^transformer\.norm\.": "model.norm.",
        r"(?<=\d)\.ln\.": ".input_layernorm.",
        r"\.mixer\.": ".self_attn.",
        **aliases,
    }


def _bert(config: Config) -> Config:
    offset = config.get("position_offset")
    if not isinstance(offset, int):
        return {}
    return {"model_type": "roberta", "pad_token_id": offset - 1}


def _llava(config: Config) -> Config:
    is_mistral = config.get("text_architecture") == "MistralForCausalLM"
    text = config.get("text_config", {}) | {"vocab_size": config.get("vocab_size")}
    return {"text_config": text | {"model_type": "mistral" if is_mistral else "llama"}}


def _as(model_type: str, layout: MlcLayout) -> MlcLayout:
    return replace(layout, config=lambda config: {"model_type": model_type} | layout.config(config))


_PLAIN = MlcLayout()
_WINDOWED = MlcLayout(has_sliding_window=True)
_GEMMA = MlcLayout(has_sliding_window=True, has_one_added=True)
_PHI3 = MlcLayout(_phi({r"\.out_proj\.": ".o_proj."}))
_PHI2_ALIASES = {
    r"\.out_proj\.": ".dense.",
    r"^lm_head\.ln\.": "model.final_layernorm.",
    r"^lm_head\.linear\.": "lm_head.",
}
_QWEN35 = MlcLayout({r"\.conv1d_weight$": ".conv1d.weight"}, has_one_added=True)
# w_uk and w_uv repeat kv_b_proj.
_DEEPSEEK = MlcLayout({r"\.mlp\.e_score": ".mlp.gate.e_score"}, ignored=(r"\.w_u[kv]",))
_RWKV = MlcLayout({r"^model\.": "rwkv."}, keeps_transposes=True)
_BERT = MlcLayout(config=_bert, pooling=Pooling("first", normalizes=True))

LAYOUTS: dict[str, MlcLayout] = {
    **dict.fromkeys(("llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "stablelm"), _PLAIN),
    **dict.fromkeys(("baichuan", "internlm", "internlm2", "orion", "minicpm", "nemotron"), _PLAIN),
    **dict.fromkeys(("gpt2", "gpt_bigcode", "gpt_neox", "olmo", "olmo2", "deepseek"), _PLAIN),
    **dict.fromkeys(("mistral", "ministral3"), _WINDOWED),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), _GEMMA),
    **dict.fromkeys(("phi3", "phi3_v"), _PHI3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _QWEN35),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _DEEPSEEK),
    **dict.fromkeys(("rwkv5", "rwkv6"), _RWKV),
    "bert": _BERT,
    "bert-bge": _as("bert", _BERT),
    "qwen3-embedding": _as("qwen3", MlcLayout(pooling=Pooling("last", normalizes=True))),
    "chatglm": MlcLayout({r"^transformer\.embedding\.": "transformer.embedding.word_embeddings."}),
    "cohere": MlcLayout({r"\.out_proj\.": ".o_proj."}),
    # This scaling only tells MLC's kernels which values make a pair.
    "gptj": MlcLayout(config=lambda config: {"rope_scaling": None}),
    "llama4": MlcLayout({r"\.router\.router\.": ".router."}),
    "llava": MlcLayout(config=_llava),
    "mixtral": MlcLayout({r"\.moe\.": ".mlp."}),
    "phi": MlcLayout(_phi(_PHI2_ALIASES)),
    "phi-msft": MlcLayout(
        {r"^transformer\.embd\.": "transformer.embd.wte."},
        config=lambda config: {"pad_vocab_size_multiple": 1},
    ),
    "qwen": MlcLayout(has_up_first=True),
    # All three sizes were published with this window, which MLC leaves out.
    "starcoder2": MlcLayout(config=lambda config: {"sliding_window": 4096}),
}


def find_layout(model_type: object, origin: str) -> MlcLayout:
    """`origin` names the folder or its config in the error."""
    if not isinstance(model_type, str) or model_type not in LAYOUTS:
        raise ModelLoadError(
            f"{origin}: MLC's model_type {model_type!r} is not supported. Use the model's "
            f"safetensors. MLC's folders run for {', '.join(sorted(LAYOUTS))}."
        )
    return LAYOUTS[model_type]
