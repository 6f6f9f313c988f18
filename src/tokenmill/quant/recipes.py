"""What each name of a quantization makes of a model's matrices."""

from dataclasses import dataclass

from tokenmill.quant.formats import FLOATS, SUPER, SUPER_GROUP, Field, Format

Q8 = Format("q8", "u8", Field("f16", 32))
Q6 = Format("q6", "u6", Field("i8", 16), SUPER)
Q5 = Format("q5", "u5", Field("f16", 32))
Q4 = Format("q4", "u4", Field("f16", 32))
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = Format("MXFP4", "u4", Field("e8m0", 32), levels=_DOUBLED_E2M1)
NVFP4 = Format("NVFP4", "u4", Field("ue4m3", 16), levels=_DOUBLED_E2M1, factor=0.5)
_Q3 = Format("q3", "u3", Field("f16", 40))
_E4M3 = Format("fp8 e4m3", "e4m3", Field("f32", SUPER_GROUP))
_E5M2 = Format("fp8 e5m2", "e5m2", Field("f32", SUPER_GROUP))


@dataclass(frozen=True)
class Recipe:
    layers: Format
    vocabulary: Format | None
    """The format of the embedding and the output head. None leaves them as they are stored."""


QUANTIZATIONS = tuple(format.name for format in (Q4, Q5, Q6, Q8))
"""The names of our own recipes that make a model smaller, from the smallest."""
OWN_RECIPES = {format.name: Recipe(format, format) for format in (Q4, Q5, Q6, Q8, *FLOATS.values())}

_MLC_RECIPES = {
    **{f"q0{name}": OWN_RECIPES[name] for name in FLOATS},
    **dict.fromkeys(("q3f16_0", "q3f16_1"), Recipe(_Q3, _Q3)),
    **dict.fromkeys(("q4f16_0", "q4f16_1", "q4bf16_0", "q4bf16_1", "q4f32_1"), Recipe(Q4, Q4)),
    **dict.fromkeys(("q4f16_2", "q4f16_autoawq"), Recipe(Q4, None)),
    "q4f16_ft": Recipe(Q4, Q4),
    "e5m2_e5m2_f16": Recipe(_E5M2, None),
    "e4m3_e4m3_f16": Recipe(_E4M3, None),
    "e4m3_e4m3_f16_max_calibrate": Recipe(_E4M3, None),
    "fp8_e4m3fn_bf16_block_scale": Recipe(_E4M3, None),
    "fp8_e4m3fn_bf16_block_scale_static_activation": Recipe(_E4M3, None),
}

RECIPES = OWN_RECIPES | _MLC_RECIPES
