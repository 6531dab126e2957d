"""Compares each GPU kernel with its reference at startup, and replaces any that fails."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from inspect import getattr_static

from foveate.models.families.base import ModelConfig
from foveate.models.kernels.cases.inputs import DeltaSizes
from foveate.models.kernels.cases.suite import Case, Sizes, error_of, kernel_cases
from foveate.models.kernels.fp8 import FP8
from foveate.models.kernels.quantized import INT8, Scheme
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device
from foveate.models.layers.delta_net import DeltaNetConfig
from foveate.models.layers.latent_attention import LatentAttentionConfig
from foveate.models.parallel import TPGroup, length

logger = logging.getLogger(__name__)

# These reference kernels read values back from the device, which a CUDA graph cannot do.
_SYNCHRONIZING = {
    "paged_attention", "prefix_attention", "expanded_attention", "segment_attention", "mix_experts",
    "causal_conv", "delta_rule",
}  # fmt: skip


def check_kernels(
    kernels: Kernels,
    config: ModelConfig,
    tp_group: TPGroup,
    block_size: int,
    schemes: Collection[Scheme] = (),
    lora_rank: int = 0,
) -> None:
    """Call before the weights load. Does nothing for CPU or reference kernels."""
    if kernels.capturable:
        sizes = replace(
            sizes_of(config, tp_group),
            block_size=block_size,
            schemes=frozenset(schemes),
            lora_rank=lora_rank,
            fp8_cache=kernels.kv_dtype == FP8,
        )
        replace_faulty(kernels, sizes, kernel_cases(sizes))


def check_int8_linear(kernels: Kernels) -> None:
    """For the transformers backend, which calls no other kernel."""
    if kernels.capturable:
        sizes = Sizes(hidden=1, heads=1, kv_heads=1, head_size=1, schemes=frozenset([INT8]))
        replace_faulty(kernels, sizes, (c for c in kernel_cases(sizes) if c.kernel == "linear"))


def sizes_of(config: ModelConfig, tp_group: TPGroup) -> Sizes:
    decoder = config.decoder
    # The layers that attend have the same sizes, and so do the recurrent ones.
    attention = min(decoder.attention, key=lambda spec: spec.is_recurrent)
    rotary_size = min(2 * len(decoder.rope.frequencies), attention.rotary_size)
    delta = None
    for spec in set(decoder.attention):
        if isinstance(spec, DeltaNetConfig):
            value_heads, key_heads = map(length, spec.shard(tp_group))
            delta = DeltaSizes(value_heads, key_heads, spec.head_size, spec.value_size, spec.taps)
    heads, kv_heads = attention.shard(tp_group)
    expanded_sizes = None
    if isinstance(attention, LatentAttentionConfig):
        expanded_sizes = (attention.nope_size, attention.value_size)
    return Sizes(
        hidden=decoder.hidden,
        heads=length(heads),
        kv_heads=length(kv_heads),
        head_size=attention.head_size,
        latent_size=attention.latent_size,
        expanded_sizes=expanded_sizes,
        unrotated_size=attention.rotary_size - rotary_size,
        head_norm=attention.head_norm_eps is not None,
        windows=frozenset(spec.window for spec in decoder.attention),
        delta=delta,
        adds_after_norms=decoder.norms.after_mlp is not None,
        activation=decoder.activation,
        tower_width=config.tower.width,
        tower_heads=config.tower.heads,
        tower_activation=config.tower.activation,
        tower_rope=config.tower.rope,
        experts=decoder.experts.experts if decoder.experts else 0,
        routing=decoder.experts.routing if decoder.experts else None,
    )


def replace_faulty(kernels: Kernels, sizes: Sizes, cases: Iterable[Case]) -> None:
    replaced: list[str] = []
    for case in cases:
        if case.kernel in replaced or not (fault := _find_fault(case, kernels, sizes)):
            continue
        logger.warning(
            "SELF-CHECK FAILED: the GPU kernel %s %s. The torch reference runs instead, which "
            "gives the right answers but is slower. Please report this, with the GPU's name and "
            "the versions of torch and triton.",
            f"{case.kernel} ({case.label})" if case.label else case.kernel,
            fault,
        )
        setattr(kernels, case.kernel, getattr_static(Kernels, case.kernel).__get__(kernels))
        replaced.append(case.kernel)
    if replaced:
        kernels.name += f" (but torch's {', '.join(replaced)})"
    synchronizing = _SYNCHRONIZING | ({"linear"} if sizes.latent_size else set())
    kernels.capturable &= synchronizing.isdisjoint(replaced)


def _find_fault(case: Case, kernels: Kernels, sizes: Sizes) -> str | None:
    try:
        with current_device(kernels.device):
            error = error_of(case, kernels, sizes)
    except Exception as raised:  # from the compiler, the driver, or a missing C compiler
        logger.debug("The self-check of %s raised", case.kernel, exc_info=raised)
        return f"raised {type(raised).__name__}: {str(raised).strip()[-300:]}"
    allowed = case.tolerance(kernels.dtype)
    return f"is off by {error:.3g}, where {allowed:g} is allowed" if error > allowed else None
