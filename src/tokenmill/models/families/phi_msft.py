"""Phi-1.5 and Phi-2 as Microsoft first published them, with other keys and tensor names."""

from tokenmill.ir.naming import Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.families.gptj import with_llama_keys
from tokenmill.models.families.phi import Phi
from tokenmill.models.family import Family

_NAMES = {
    "model.embed_tokens": "transformer.embd.wte",
    "model.layers": "transformer.h",
    "model.norm": "lm_head.ln",
    "lm_head": "lm_head.linear",
    "input_layernorm": "ln",
    "self_attn": "mixer",
    "o_proj": "out_proj",
    "up_proj": "fc1",
    "down_proj": "fc2",
}


class PhiMsft(Phi):
    def read_config(self, config: Config) -> Config:
        config.refuse("num_local_experts", unless=None)  # Phixtral has this model_type too.
        multiple = config.size("pad_vocab_size_multiple", 64)
        padded = -(-config.size("vocab_size") // multiple) * multiple
        config = config.with_aliases(num_key_value_heads="n_head_kv").with_values(vocab_size=padded)
        return with_llama_keys(config)

    def naming(self) -> Naming:
        return Naming(_NAMES, fused("Wqkv", self.shape.qkv))


FAMILY = Family(PhiMsft, model_types=("phi-msft",))
