"""Phi-3 Vision and Phi-3.5 Vision, of which only the text model is run."""

from tokenmill.ir.naming import Naming
from tokenmill.models.families.phi3 import Phi3
from tokenmill.models.family import Family


class Phi3V(Phi3):
    def naming(self) -> Naming:
        return super().naming().extended({}, (r"^model\.vision_embed_tokens\.",))


FAMILY = Family(Phi3V, model_types=("phi3_v",))
