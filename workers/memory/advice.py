"""Explains why a model does not fit, and suggests options. Each suggestion is checked to fit."""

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

_USEFUL_CONTEXT = 1024  # a shorter context holds few images, so it is not suggested
_HIGH_UTILIZATION = 0.97
_MAX_CHANGES = 3  # in one suggestion
_TP_SIZES = (2, 4, 8, 16)
# Their defaults shrink to fit, so leaving them out can help.
_SIZE_OPTIONS = (
    "max_model_len",
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "max_num_batched_tiles",
    "mm_processor_cache_gb",
    "image_memory_bytes",
)

# Options that could help, each with the values to try, from the smallest change on.
_Candidates = dict[str, list[Any]]


class Suggestion(NamedTuple):
    options: Mapping[str, Any]  # None means leaving the option out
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
        found = "; ".join(map(str, find_suggestions(estimator, options, hardware)))
        advice = f"Each of these would work: {found}." if found else no_suggestion_text(hardware)
        raise ModelError(f"{shortfall(plan, options, hardware)} {advice}")
    return plan


def shortfall(plan: MemoryPlan, options: EngineOptions, hardware: Hardware) -> str:
    """Describes how much memory the plan needs, and how much there is."""
    asked = options.max_model_len
    if options.kv_cache_memory_bytes and plan.total_bytes <= plan.budget_bytes:
        return (
            f"kv_cache_memory_bytes={options.kv_cache_memory_bytes} holds {plan.max_model_len} "
            f"tokens, at {plan.kv_bytes_per_token:,} bytes each in blocks of "
            f"{options.kv_block_size}. "
            + (f"Lower max_model_len from {asked}, or raise it." if asked else "Raise it.")
        )
    subject = f" with max_model_len={asked}" if asked and plan.max_supported_len else ""
    place = "each rank" if options.tensor_parallel_size > 1 else "it"
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in plan.parts.items() if size)
    if plan.total_bytes > sum(plan.parts.values()):
        parts += f", or {format_bytes(plan.loading_bytes)} beside the weights while they load"
    return (
        f"{options.model} does not fit{subject}: {place} needs "
        f"{'' if plan.kv_cache_bytes else 'over '}{format_bytes(plan.total_bytes)} ({parts}), "
        f"and has {format_bytes(plan.budget_bytes)} ({budget_source(options, hardware)})."
    )


def budget_source(options: EngineOptions, hardware: Hardware) -> str:
    """Describes where the memory budget comes from."""
    budget = hardware.budget(options)
    total = format_bytes(hardware.total)
    if not hardware.is_gpu:
        return f"{UTILIZATION:.0%} of {total} of free memory"
    if budget == hardware.free < hardware.total:
        return f"all that is free of the GPU's {total}"
    return f"{budget / hardware.total:.0%} of the GPU's {total}"


def no_suggestion_text(hardware: Hardware) -> str:
    device = "a larger GPU" if hardware.is_gpu else "more memory"
    return f"No option would make it fit: use a smaller model, or {device}."


def format_bytes(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB // 10 else f"{size / 2**20:.1f} MiB"


def find_suggestions(
    estimator: MemoryEstimator, options: EngineOptions, hardware: Hardware
) -> list[Suggestion]:
    """Returns the fewest changes that fit on the same devices, then those with more GPUs."""
    min_context = min(
        options.max_model_len or _USEFUL_CONTEXT, _USEFUL_CONTEXT, estimator.max_positions
    )
    candidates = dict(_candidates(estimator, options, hardware))

    def attempt(changes: Mapping[str, Any]) -> Suggestion | None:
        try:
            changed = replace(options, **changes)
            tp_group = estimator.largest_rank(changed.tensor_parallel_size)
        except ValueError:  # options that exclude each other, or too many ranks
            return None
        # The transformers backend cannot quantize a sharded model.
        if not estimator.is_paged and changed.quantization and tp_group.size > 1:
            return None
        plan = plan_memory(estimator, changed, hardware, tp_group)
        if not plan.fits or plan.max_model_len < min_context:
            return None
        if "max_model_len" in changes:
            longest = plan.max_supported_len
            return Suggestion({**changes, "max_model_len": longest}, longest)
        return Suggestion(changes, plan.max_model_len)

    def first_that_fits(chosen: _Candidates) -> Suggestion | None:
        changes = (dict(zip(chosen, values, strict=True)) for values in product(*chosen.values()))
        return next(filter(None, map(attempt, changes)), None)

    def fewest_changes(required: _Candidates) -> list[Suggestion]:
        for count in range(0 if required else 1, _MAX_CHANGES + 1 - len(required)):
            subsets = (dict(items) | required for items in combinations(candidates.items(), count))
            if found := list(filter(None, map(first_that_fits, subsets))):
                return found
        return []

    more_gpus = {"tensor_parallel_size": [n for n in _TP_SIZES if n > options.tensor_parallel_size]}
    return fewest_changes({}) + (fewest_changes(more_gpus) if hardware.is_gpu else [])


def _candidates(
    estimator: MemoryEstimator, options: EngineOptions, hardware: Hardware
) -> Iterator[tuple[str, list[Any]]]:
    yield from ((name, [None]) for name in _SIZE_OPTIONS if getattr(options, name))
    if options.quantization != "int4":
        smaller = estimator.quantizations[bool(options.quantization) :]
        yield "quantization", list(smaller)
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
