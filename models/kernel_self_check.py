"""Tries each GPU kernel against its twin before a model runs, and replaces those that fail."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from types import MethodType

from foveate.models.families.base import ModelConfig
from foveate.models.kernels.cases import TOLERANCES, Case, Sizes, error_of, kernel_cases
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device
from foveate.models.layers.attention import GroupedAttentionConfig
from foveate.models.layers.latent_attention import LatentAttentionConfig
from foveate.models.parallel import TPGroup

logger = logging.getLogger(__name__)


def check_kernels(
    kernels: Kernels, config: ModelConfig, tp_group: TPGroup, block_size: int, int8: bool = False
) -> None:
    """Call before the weights load. It does nothing to a CPU's kernels, or to the twins."""
    if kernels.capturable:
        sizes = replace(sizes_of(config, tp_group), block_size=block_size, int8=int8)
        replace_faulty(kernels, sizes, kernel_cases(sizes))


def check_int8_linear(kernels: Kernels) -> None:
    """For a model that calls no other kernel."""
    if kernels.capturable:
        sizes = Sizes(hidden=1, heads=1, kv_heads=1, head_size=1, int8=True)
        replace_faulty(kernels, sizes, (t for t in kernel_cases(sizes) if t.kernel == "linear"))


def sizes_of(config: ModelConfig, tp_group: TPGroup) -> Sizes:
    decoder, attention = config.decoder, config.decoder.attention
    heads, latent_size = attention.local_heads(tp_group), None
    if isinstance(attention, LatentAttentionConfig):
        kv_heads, latent_size = slice(0, 1), attention.latent_size
    elif isinstance(attention, GroupedAttentionConfig):
        kv_heads = attention.share(tp_group)[1]
    else:
        raise TypeError(f"the self-check knows no {type(attention).__name__}")
    return Sizes(
        hidden=decoder.hidden,
        heads=heads.stop - heads.start,
        kv_heads=kv_heads.stop - kv_heads.start,
        head_size=attention.rotary_size + (latent_size or 0),
        latent_size=latent_size,
        activation=decoder.activation,
        tower_width=config.tower.width,
        tower_heads=config.tower.heads,
        tower_activation=config.tower.activation,
        experts=decoder.experts.experts if decoder.experts else 0,
        routing=decoder.experts.routing if decoder.experts else None,
    )


def replace_faulty(kernels: Kernels, sizes: Sizes, chosen: Iterable[Case]) -> None:
    replaced: list[str] = []
    for case in chosen:
        if case.kernel in replaced or not (fault := _fault_in(case, kernels, sizes)):
            continue
        logger.warning(
            "SELF-CHECK FAILED: the GPU kernel %s %s. Its plain torch twin runs instead, which "
            "gives the right answers but is slower. Please report this, with the GPU's name and "
            "the versions of torch and triton.",
            f"{case.kernel} ({case.label})" if case.label else case.kernel,
            fault,
        )
        setattr(kernels, case.kernel, MethodType(getattr(Kernels, case.kernel), kernels))
        replaced.append(case.kernel)
    if replaced:
        kernels.name += f" (but torch's {', '.join(replaced)})"
    # These twins read sizes back from the device, which a graph cannot do.
    waiting = {"paged_attention", "mix_experts", *(["linear"] if sizes.latent_size else [])}
    kernels.capturable &= waiting.isdisjoint(replaced)


def _fault_in(case: Case, kernels: Kernels, sizes: Sizes) -> str | None:
    try:
        with current_device(kernels.device):
            error = error_of(case, kernels, sizes)
    except Exception as raised:  # from the compiler, the driver, or a missing C compiler
        logger.debug("The case of %s raised", case.kernel, exc_info=raised)
        return f"raised {type(raised).__name__}: {str(raised).strip()[-300:]}"
    allowed = TOLERANCES[kernels.dtype]
    return f"is off by {error:.3g}, where {allowed:g} is allowed" if error > allowed else None
