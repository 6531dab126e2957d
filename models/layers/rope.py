"""Rotary position embedding: a config's frequencies, and a step's cosines and sines."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.loading.config import Config


@dataclass(frozen=True, slots=True)
class RopeConfig:
    frequencies: tuple[float, ...]
    # LongRoPE: a sequence longer than `switch` uses the other table, for all of its positions.
    long_frequencies: tuple[float, ...] | None = None
    switch: int | None = None
    amplitude: float = 1.0
    axes: tuple[int, ...] | None = None  # M-RoPE: each frequency's axis of the positions
    extended_length: int = 0  # YaRN: the context that the frequencies were scaled for

    @classmethod
    def read(
        cls,
        config: Config,
        size: int,
        has_yarn: bool = True,
        *,
        may_be_partial: bool = False,
        parameters: Config | None = None,
        theta_key: str = "rope_theta",
    ) -> "RopeConfig":
        """`parameters` and `theta_key` are for a model with a rope for each type of layer."""
        scaling = parameters or rope_parameters(config)
        theta = scaling.optional("rope_theta", float)
        if theta is None:
            theta = config.get(theta_key, 10000.0)
        else:
            config.assume(**{theta_key: theta})
        fraction = _preferring(scaling, config, "partial_rotary_factor")
        if may_be_partial:
            size = _rotary_size(fraction, size)
        else:
            fraction.expect(partial_rotary_factor=1.0)
        # float32, as in the original code: at position 100,000 the last bit affects results.
        periods = theta ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        kind = "default" if kind == "mrope" else kind  # see `MRope`
        if kind in ("su", "longrope"):
            return _long_rope(periods, config, scaling)
        if kind == "yarn" and has_yarn:
            return _yarn(periods, theta, config, scaling)
        frequencies = 1 / periods
        if kind == "linear":
            frequencies /= scaling.require("factor", float)
        elif kind == "llama3":
            frequencies = _llama3_frequencies(
                frequencies, _original_length(config, scaling), scaling
            )
        elif kind == "dynamic":
            # It scales only sequences beyond max_position_embeddings, which the engine refuses.
            scaling.require("factor", float)
        elif kind != "default":
            raise scaling.unsupported("rope_type", f"is {kind!r}, which cannot run here")
        return cls(tuple(frequencies.tolist()))


def rope_parameters(config: Config) -> Config:
    """As in transformers, `rope_scaling` replaces all of the newer `rope_parameters`."""
    scaling = config.section("rope_scaling")
    if not scaling.values:
        return config.section("rope_parameters")
    config.assume(rope_parameters=scaling.values)
    return scaling


class MRope(NamedTuple):
    """Positions on three axes: time, height and width. Each frequency reads one of them."""

    default_sections: tuple[int, ...]  # of `mrope_section`, which counts each axis's frequencies
    interleaved: bool = False  # the axes take turns among the frequencies

    def axes(self, parameters: Config, frequencies: int) -> tuple[int, ...]:
        key = "mrope_section"
        sections = parameters.get(key, list(self.default_sections))
        parameters.assume(mrope_interleaved=self.interleaved)
        are_counts = all(type(count) is int and count >= 0 for count in sections)
        if not are_counts or (self.interleaved and len(sections) < 3):
            raise parameters.error(key, f"must count each axis, and not be {sections}")
        if self.interleaved:  # time gets the turns of an axis that has run out
            return tuple(n % 3 if n // 3 < sections[n % 3] else 0 for n in range(frequencies))
        if sum(sections) != frequencies:
            raise parameters.error(key, f"must add up to {frequencies}, half the head size")
        return tuple(n % 3 for n, count in enumerate(sections) for _ in range(count))


def pairs_as_halves(rows: Tensor, start: int, end: int) -> Tensor:
    """Reorders [start, end) of the last axis, for a model that rotates neighbours (2i, 2i + 1).

    Our rope pairs a dimension of the first half with one of the second. If the rows of both the
    queries and the keys are reordered so, their dot products are the model's.
    """
    before, pairs, after = rows.tensor_split([start, end], dim=-1)
    return torch.cat([before, pairs[..., 0::2], pairs[..., 1::2], after], dim=-1)


def _preferring(first: Config, second: Config, key: str) -> Config:
    """The config to read `key` from."""
    if first.values.get(key) is None:
        first.optional(key, object)
        return second
    second.assume(**{key: first.values[key]})
    return first


def _rotary_size(config: Config, head_size: int) -> int:
    size = int(head_size * config.get("partial_rotary_factor", 1.0))
    if not 0 < size + size % 2 <= head_size:
        raise config.error("partial_rotary_factor", f"must select 1 to {head_size} dimensions")
    return size


def _original_length(config: Config, scaling: Config) -> int:
    key = "original_max_position_embeddings"
    longest = config.size("max_position_embeddings", 2048)
    return _preferring(config, scaling, key).size(key, longest)


def _long_rope(periods: Tensor, config: Config, scaling: Config) -> RopeConfig:
    def table(key: str) -> tuple[float, ...]:
        factors = scaling.require(key, list)
        if len(factors) != len(periods):
            raise scaling.error(key, f"must have {len(periods)} entries, half the head size")
        return tuple((1 / (periods.new_tensor(factors) * periods)).tolist())

    original = _original_length(config, scaling)
    stretch = max(scaling.get("factor", config.size("max_position_embeddings", 2048) / original), 1)
    # The amplitude applies to short sequences too.
    amplitude = scaling.get(
        "attention_factor", math.sqrt(1 + math.log(stretch) / math.log(original))
    )
    return RopeConfig(table("short_factor"), table("long_factor"), original, amplitude)


def _yarn(periods: Tensor, theta: float, config: Config, scaling: Config) -> RopeConfig:
    """Keeps the frequencies that turn over `beta_fast` times in the original context, divides by
    `factor` those that turn under `beta_slow` times, and interpolates between them by index."""
    original = _original_length(config, scaling)
    factor = scaling.get("factor", config.size("max_position_embeddings", 2048) / original)
    turns = (scaling.get("beta_fast", 0.0) or 32, scaling.get("beta_slow", 0.0) or 1)
    if min(factor, *turns) <= 0:
        raise scaling.error("factor", "must be positive, and so must beta_fast and beta_slow")
    first, last = (len(periods) * math.log(original / (math.tau * n), theta) for n in turns)
    if scaling.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(periods) - 1)
    indices = torch.arange(len(periods), dtype=torch.float32, device="cpu")
    kept = 1 - ((indices - first) / (last - first or 0.001)).clamp(0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept

    gain = 0.1 * math.log(max(factor, 1))
    upper = scaling.get("mscale", 0.0)
    lower = scaling.get("mscale_all_dim", 0.0)
    amplitude = (1 + gain * upper) / (1 + gain * lower) if upper and lower else 1 + gain
    return RopeConfig(
        tuple(frequencies.tolist()),
        amplitude=scaling.get("attention_factor", amplitude),
        extended_length=int(original * factor),
    )


def _llama3_frequencies(frequencies: Tensor, original: int, scaling: Config) -> Tensor:
    """Low frequencies are scaled down, high ones kept, and those between are interpolated."""
    low, high = (scaling.require(f"{end}_freq_factor", float) for end in ("low", "high"))
    turns = original * frequencies / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.require("factor", float) + kept * frequencies


class Rope:
    def __init__(self, config: RopeConfig, device: torch.device, dtype: torch.dtype) -> None:
        tables = (config.frequencies, config.long_frequencies or config.frequencies)
        self._tables = torch.tensor(tables, dtype=torch.float32, device=device)
        self._axes = torch.tensor(config.axes or (0,), device=device)
        self._amplitude = config.amplitude
        self._dtype = dtype

    def __call__(self, positions: Tensor, is_long: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [tokens, size / 2], for positions of [tokens, axes].

        `is_long` is 0 or 1 for each token.
        """
        tables = self._tables[0] if is_long is None else self._tables.index_select(0, is_long)
        angles = positions.index_select(1, self._axes) * tables
        cos = angles.cos()
        sin = angles.sin()
        if self._amplitude != 1:
            cos *= self._amplitude
            sin *= self._amplitude
        return cos.to(self._dtype), sin.to(self._dtype)
