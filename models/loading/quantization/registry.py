"""Finds a checkpoint's format, and checks the `quantization` option against it."""

from collections.abc import Callable
from dataclasses import replace

from foveate.models.errors import ModelError
from foveate.models.loading.config import Config
from foveate.models.loading.quantization.awq import Awq
from foveate.models.loading.quantization.base import QuantFormat, one_of, refusal
from foveate.models.loading.quantization.compressed_tensors import CompressedTensors
from foveate.models.loading.quantization.fp8 import Fp8
from foveate.models.loading.quantization.gptq import Gptq
from foveate.models.loading.quantization.modes import WEIGHT_ONLY, scheme_for

# By `quant_method`.
_FORMATS: dict[str, Callable[[Config], QuantFormat]] = {
    "awq": Awq.from_config,
    "gptq": Gptq.from_config,
    "compressed-tensors": CompressedTensors.from_config,
    "fp8": Fp8.from_config,
    "fbgemm_fp8": Fp8.from_config,
}
_KEYS = ("quantization_config", "compression_config")  # the second is from early llm-compressor
DECODER_SECTIONS = ("text_config", "llm_config", "language_config")


def find_quant_format(config: Config, has_experts: bool = False) -> QuantFormat | None:
    """From the top level of config.json, or else from its text model. Refuses what cannot run."""
    nested = [
        config.section(name)
        for name in DECODER_SECTIONS
        if isinstance(own := config.values.get(name), dict) and any(map(own.get, _KEYS))
    ]
    found = [(owner, key) for owner in (config, *nested) for key in _KEYS if owner.values.get(key)]
    if not found:
        return None
    for owner, key in found[1:]:
        owner.ignore(key)
    owner, key = found[0]
    section = owner.section(key)
    method = one_of(section, "quant_method", *_FORMATS)
    if method is None:
        raise refusal(section, "quant_method", "is missing")
    quant_format = _FORMATS[method](section)
    for layout in quant_format.layouts if has_experts else ():
        # Both need a gather of each expert's own inputs.
        if layout.act_order or (layout.scheme.weights == "int8" and not layout.symmetric):
            what = "activation order" if layout.act_order else "asymmetric 8-bit weights"
            raise refusal(owner, key, f"has {what}, which cannot run in a model with experts")
    return replace(quant_format, decoder_only=owner is not config)


def smaller_modes(quant_format: QuantFormat | None) -> tuple[str, ...]:
    """The values of the option that save memory with this checkpoint, from the most exact."""
    if quant_format is None:
        return WEIGHT_ONLY
    stored = {layout.scheme.weights for layout in quant_format.layouts}
    return tuple(mode for mode in WEIGHT_ONLY if mode in stored)


def check_quantization(
    quantization: str | None, quant_format: QuantFormat | None, is_gpu: bool = False
) -> None:
    """Raises unless the option suits the checkpoint and the device."""
    if quantization is None:
        return
    if quantization == "w8a8" and is_gpu:
        raise ModelError("quantization='w8a8' runs only on a CPU. On a GPU, use 'fp8' or 'int8'.")
    scheme = scheme_for(quantization, "decoder")
    if quant_format is None:
        if scheme is None:
            raise ModelError(
                f"quantization={quantization!r} names a format of checkpoint, but this one has no "
                "quantization_config. To quantize it while it loads, use 'int4' or 'int8'."
            )
        return
    stored = {layout.scheme.weights for layout in quant_format.layouts}
    is_named = quantization.removesuffix("_marlin") == quant_format.method
    if not is_named and (scheme is None or scheme.weights not in stored):
        raise ModelError(
            f"quantization={quantization!r} does not match this checkpoint, which is already "
            f"quantized ({quant_format.summary}): leave the option out."
        )
