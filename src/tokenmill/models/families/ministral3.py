"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with the position."""

from functools import cached_property

from tokenmill.ir.ops import Value
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.models.config import Config
from tokenmill.models.families.mistral import Mistral
from tokenmill.models.family import Family
from tokenmill.models.rope import rope_settings


class Ministral3(Mistral):
    embedding_architecture = "Ministral3Model"

    def read_config(self, config: Config) -> Config:
        if "rope_parameters" not in config and "rope_theta" not in config:
            raise config.error("rope_parameters is missing")
        return config.with_defaults(head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5)

    def attention(self, projected: list[Value], name: str, index: int) -> Value:
        queries, *others = projected
        if self._query_scale is not None:
            queries = self.trace.multiply(queries, self._query_scale)
        return super().attention([queries, *others], name, index)

    @cached_property
    def _query_scale(self) -> Value | None:
        """It is 1 within the window that the model was first trained on."""
        _, settings, _ = rope_settings(self.config)
        if not settings.values.get("llama_4_scaling_beta"):
            return None
        period = settings.size("original_max_position_embeddings", self.window)
        return self.trace.emit(PositionScale(period, settings.number("llama_4_scaling_beta")))


FAMILY = Family(Ministral3, model_types=("ministral3",))
