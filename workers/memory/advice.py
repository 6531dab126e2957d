"""Why a plan does not fit, and which options would work. Each is planned before it is offered."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, product
from typing import Any, NamedTuple

import torch

from foveate.models.errors import ModelError
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.estimate import MemoryEstimator
from foveate.workers.memory.hardware import UTILIZATION, Hardware
from foveate.workers.memory.plan import MemoryPlan, plan_memory

_USEFUL_CONTEXT = 1024  # less holds few images, so it is not worth advising
_HIGH_UTILIZATION = 0.97
_MOST_CHANGES = 3
_RANK_COUNTS = (2, 4, 8, 16)
_SIZES_A_USER_MAY_GIVE = (
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "max_num_batched_tiles",
    "mm_processor_cache_gb",
)

_Lever = tuple[str, list[Any]]  # an option that could help, and its values from the mildest on


class Suggestion(NamedTuple):
    options: Mapping[str, Any]  # None means leaving it out
    max_model_len: int

    def __str__(self) -> str:
        changes = " and ".join(
            f"no {name}" if value is None else f"{name}={value!r}"
            for name, value in self.options.items()
        )
        if self.options.get("max_model_len"):
            return changes
        return f"{changes} (a context of {self.max_model_len:,} tokens)"


def require_fit(
    estimator: MemoryEstimator, options: EngineOptions, hardware: Hardware, tp_group: TPGroup
) -> MemoryPlan:
    plan = plan_memory(estimator, options, hardware, tp_group)
    if not plan.fits:
        remedies = "; ".join(map(str, find_suggestions(estimator, options, hardware)))
        cure = f"Each of these would work: {remedies}." if remedies else no_remedy(hardware)
        raise ModelError(f"{shortfall(plan, options, hardware)} {cure}")
    return plan


def shortfall(plan: MemoryPlan, options: EngineOptions, hardware: Hardware) -> str:
    asked, given = options.max_model_len, options.kv_cache_memory_bytes
    if given and plan.total_bytes <= plan.budget_bytes:
        return (
            f"kv_cache_memory_bytes={given} holds {plan.max_model_len} tokens, at "
            f"{plan.kv_bytes_per_token:,} bytes each in blocks of {options.kv_block_size}. "
            + (f"Lower max_model_len from {asked}, or raise it." if asked else "Raise it.")
        )
    subject = f" with max_model_len={asked}" if asked and plan.longest_context else ""
    place = "each rank" if options.tensor_parallel_size > 1 else "it"
    parts = ", ".join(f"{name} {readable(size)}" for name, size in plan.parts.items() if size)
    if plan.total_bytes > sum(plan.parts.values()):
        parts += f", or {readable(plan.loading_bytes)} beside the weights while they load"
    return (
        f"{options.model} does not fit{subject}: {place} needs "
        f"{'' if plan.kv_cache_bytes else 'over '}{readable(plan.total_bytes)} ({parts}), and has "
        f"{readable(plan.budget_bytes)} ({budget_source(options, hardware)})."
    )


def budget_source(options: EngineOptions, hardware: Hardware) -> str:
    budget, total = hardware.budget(options), readable(hardware.total)
    if not hardware.is_gpu:
        return f"{UTILIZATION:.0%} of {total} of free memory"
    if budget == hardware.free < hardware.total:
        return f"all that is free of the GPU's {total}"
    return f"{budget / hardware.total:.0%} of the GPU's {total}"


def no_remedy(hardware: Hardware) -> str:
    device = "a larger GPU" if hardware.is_gpu else "more memory"
    return f"No option would make it fit: use a smaller model, or {device}."


def readable(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB // 10 else f"{size / 2**20:.1f} MiB"


def find_suggestions(
    estimator: MemoryEstimator, options: EngineOptions, hardware: Hardware
) -> list[Suggestion]:
    """The fewest changes that work on the devices at hand, and then those with more GPUs."""

    def attempt(changes: Mapping[str, Any]) -> Suggestion | None:
        try:
            changed = replace(options, **changes)
        except ValueError:  # options that exclude each other
            return None
        tp_group = estimator.largest_rank(changed.tensor_parallel_size)
        if tp_group is None or (
            not estimator.is_paged and changed.quantization and tp_group.size > 1
        ):
            return None
        plan = plan_memory(estimator, changed, hardware, tp_group)
        least = min(
            options.max_model_len or _USEFUL_CONTEXT, _USEFUL_CONTEXT, estimator.max_positions
        )
        if not plan.fits or plan.max_model_len < least:
            return None
        if "max_model_len" in changes:
            changes = {**changes, "max_model_len": plan.longest_context}
        return Suggestion(changes, plan.max_model_len)

    def fewest(base: list[_Lever]) -> list[Suggestion]:
        for count in range(len(base) == 0, _MOST_CHANGES + 1 - len(base)):
            chosen = ([*more, *base] for more in combinations(levers, count))
            found = [next(filter(None, map(attempt, _trials(own))), None) for own in chosen]
            if any(found):
                return list(filter(None, found))
        return []

    levers = list(_levers(estimator, options, hardware))
    sizes = [size for size in _RANK_COUNTS if size > options.tensor_parallel_size]
    return fewest([]) + (fewest([("tensor_parallel_size", sizes)]) if hardware.is_gpu else [])


def _trials(levers: list[_Lever]) -> Iterator[dict[str, Any]]:
    names, values = zip(*levers, strict=True)
    return (dict(zip(names, choice, strict=True)) for choice in product(*values))


def _levers(
    estimator: MemoryEstimator, options: EngineOptions, hardware: Hardware
) -> Iterator[_Lever]:
    if options.max_model_len:
        yield "max_model_len", [None]
    yield from ((name, [None]) for name in _SIZES_A_USER_MAY_GIVE if getattr(options, name))
    if not options.quantization:
        yield "quantization", ["int8"]
    if hardware.dtype(options) == torch.float32:
        yield "dtype", ["float16" if hardware.default_dtype == torch.float16 else "bfloat16"]
    if not hardware.is_gpu:
        return
    if options.gpu_share is not None:
        yield "gpu_share", [share for share in (0.25, 0.5, 1) if share > options.gpu_share]
    if estimator.is_paged:
        used = options.gpu_memory_utilization or UTILIZATION
        yield "gpu_memory_utilization", [n for n in (UTILIZATION, _HIGH_UTILIZATION) if n > used]
        if options.wants_graphs:
            yield "enforce_eager", [True]
