"""Sorts a decoder's layers into KV cache groups, so that windowed layers keep only their window.

As in vLLM, each group has its own block table and at most as many layers as there are buffers. The
n-th layers of all groups share buffer n. So all blocks have one size and come from one pool, and a
block that leaves a window can serve any group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from foveate.models.layers.attention import AttentionConfig
from foveate.models.parallel import TPGroup

_MAX_GROUPS = 8  # each costs the host a block table for each sequence
_MIN_TOKENS_PER_STATE = 256
BASE_STATE_SLOTS = 8  # a running sequence takes two, and the others hold snapshots and drafts


def group_key(name: str, group: int) -> str:
    """The name of an input that each KV cache group has."""
    return f"{name}.{group}" if group else name


class LayerPlace(NamedTuple):
    group: int
    buffer: int


@dataclass(frozen=True, slots=True)
class CacheLayout:
    windows: tuple[int | None, ...]  # of each group
    places: dict[int, LayerPlace]  # by layer. A recurrent layer has none.
    tokens_per_state: int | None  # the KV cache has a slot of recurrent state for this many tokens

    @classmethod
    def of(cls, specs: Sequence[AttentionConfig]) -> "CacheLayout":
        paged = [n for n, spec in enumerate(specs) if not spec.is_recurrent]
        groups = _groups(
            full=[n for n in paged if not specs[n].window],
            windowed=[n for n in paged if specs[n].window],
        )
        windows = [[specs[layer].window or 0 for layer in group] for group in groups]
        return cls(
            windows=tuple(max(own) if own and all(own) else None for own in windows),
            places={
                layer: LayerPlace(number, buffer)
                for number, group in enumerate(groups)
                for buffer, layer in enumerate(group)
            },
            tokens_per_state=None if len(paged) == len(specs) else _tokens_per_state(specs),
        )

    @property
    def groups(self) -> int:
        return len(self.windows)

    @property
    def buffer_layers(self) -> list[int]:
        """For each buffer, one of its layers."""
        layers = {place.buffer: layer for layer, place in self.places.items()}
        return [layers[buffer] for buffer in range(len(layers))]

    def state_slots(self, tokens: int) -> int:
        """Beside a KV cache of this many tokens. Every rank gets the same number."""
        return BASE_STATE_SLOTS + tokens // self.tokens_per_state if self.tokens_per_state else 0


def _groups(full: list[int], windowed: list[int]) -> list[list[int]]:
    """The grouping that takes the least memory for a short and a long sequence together."""
    best = [sorted(full + windowed)]
    least = 2 * len(best[0])
    for size in range(max(len(full), len(windowed)) if full and windowed else 0, 0, -1):
        full_groups = [full[n : n + size] for n in range(0, len(full), size)]
        groups = full_groups + [windowed[n : n + size] for n in range(0, len(windowed), size)]
        cost = size * (len(groups) + len(full_groups))  # a group with fewer layers is padded
        if cost < least and len(groups) <= _MAX_GROUPS:
            best = groups
            least = cost
    return best


def _tokens_per_state(specs: Sequence[AttentionConfig]) -> int:
    """In 16 bits, the states then take about as much memory as the keys and values."""
    whole = TPGroup()
    state = sum(spec.state_bytes(whole, torch.bfloat16) for spec in specs)
    token = sum(spec.cached_per_token(whole) for spec in specs) * torch.bfloat16.itemsize
    return max(_MIN_TOKENS_PER_STATE, state // token if token else 0)
