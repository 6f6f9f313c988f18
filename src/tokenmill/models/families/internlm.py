"""InternLM: Llama with biases in attention, and other keys for them and for RoPE's base."""

from tokenmill.models.config import Config
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import Family


class InternLm(Llama):
    def read_config(self, config: Config) -> Config:
        base = config.section("rotary").values.get("base")
        config = config.with_defaults(attention_bias=config.flag("bias", True), rope_theta=base)
        return super().read_config(config)


FAMILY = Family(InternLm, model_types=("internlm",))
