"""What the `quantization` option does to each part of an unquantized checkpoint."""

from typing import Literal

from foveate.models.kernels.quantized import INT8, Scheme

# "tower" includes the projector. "exact" is for small matrices whose rounding costs much.
Role = Literal["tower", "decoder", "head", "exact"]

_INT4 = Scheme("int4", group_size=128)
_W8A8 = Scheme("int8", 64, "int8")
_W8A8_FINE = Scheme("int8", 32, "int16")  # a decoder's activations have large outliers
_FP8 = Scheme("fp8", activations="fp8")

# A tower is small and compute-bound, so only faster arithmetic helps it.
MODES: dict[str, dict[Role, Scheme]] = {
    "int8": {"decoder": INT8, "head": INT8},
    "int4": {"decoder": _INT4, "head": INT8},
    "w8a8": {"tower": _W8A8, "decoder": _W8A8_FINE, "head": _W8A8_FINE},
    "fp8": {"tower": _FP8, "decoder": _FP8, "head": INT8},
}
WEIGHT_ONLY = ("int8", "int4")  # from the more exact


def scheme_for(quantization: str | None, role: Role) -> Scheme | None:
    return MODES.get(quantization or "", {}).get(role)
