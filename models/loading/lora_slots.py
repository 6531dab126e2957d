"""A rank's LoRA memory: every linear layer preallocates an A and a B matrix for each slot."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import safetensors.torch
import torch

from foveate.models.kernels.datatypes import LoraMatrices
from foveate.models.loading.quantization.modes import Role
from foveate.models.loading.quantization.stored import ALL, Index, take
from foveate.models.lora import (
    NO_LORA,
    Adapter,
    LoraConfig,
    LoraTarget,
    LoraTargets,
    lora_tensors,
    module_key,
)


class _Part(NamedTuple):
    """One of the modules that a layer fuses."""

    key: str
    rows: Index  # this rank's
    fused_key: str | None  # an adapter may have one pair of matrices for all parts
    fused_rows: slice


class _Layer(NamedTuple):
    matrices: LoraMatrices
    parts: list[_Part]
    columns: Index


class LoraSlots:
    """The layers read each row's slot from tensors at fixed addresses, so that graphs can run them.

    The runner fills those tensors before each call of the model.
    """

    def __init__(self, config: LoraConfig, device: torch.device) -> None:
        self.config = config
        self.targets = LoraTargets()
        self.token_slots = torch.full((config.max_tokens,), NO_LORA, device=device)
        self.sampled_slots = self.token_slots.clone()  # for the head
        self.tower_slot = self.token_slots[:1].clone()  # one for all rows
        self._layers: list[_Layer] = []

    def add_layer(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        fused: str | None,
        rows: Sequence[Index],
        columns: Index,
        role: Role,
        dtype: torch.dtype,
        gated: bool,
    ) -> LoraMatrices:
        """Takes a `MatrixSpec`'s fields, with whole names.

        The matrices are sharded as the layer is, so a row-parallel layer's all-reduce sums them.
        """
        sizes = list(outputs.values())
        bounds = [0, *accumulate(sizes)]
        fused_key = fused and module_key(fused)
        parts = [
            _Part(module_key(name), own, fused_key, slice(start, end))
            for name, own, (start, end) in zip(outputs, rows, pairwise(bounds), strict=True)
        ]
        in_tower = role == "tower"
        for part, size in zip(parts, sizes, strict=True):
            self.targets.modules[part.key] = LoraTarget(size, inputs, in_tower)
        if fused_key:
            self.targets.modules[fused_key] = LoraTarget(sum(sizes), inputs, in_tower)

        starts = [0, *accumulate(map(_count, rows, sizes))]
        slots = self.config.slots
        rank = self.config.max_rank
        device = self.token_slots.device
        shape = (slots, len(parts), rank, _count(columns, inputs))
        a = torch.zeros(shape, dtype=dtype, device=device)
        row_slots = {"tower": self.tower_slot, "head": self.sampled_slots}
        matrices = LoraMatrices(
            a=a,
            b=a.new_zeros(slots, rank, starts[-1]),
            ranks=torch.zeros(slots, len(parts), dtype=torch.int64, device=device),
            part_starts=torch.tensor(starts, device=device),
            row_slots=row_slots.get(role, self.token_slots),
            gated=gated,
        )
        self._layers.append(_Layer(matrices, parts, columns))
        return matrices

    def mark_unused(self, prefixes: Iterable[str]) -> None:
        self.targets.unused += [f"{module_key(prefix)}." for prefix in prefixes]

    def set_slots(self, tokens: torch.Tensor, sampled: torch.Tensor) -> None:
        self.token_slots[: len(tokens)] = tokens
        self.sampled_slots[: len(sampled)] = sampled

    def select_tokens(self, rows: torch.Tensor) -> None:
        """For when the decoder goes on with only these of its tokens."""
        self.token_slots[: len(rows)] = self.token_slots.index_select(0, rows)

    def load(self, slot: int, adapter: Adapter) -> None:
        """Replaces the slot's adapter with one that `targets.check` has accepted."""
        stored = safetensors.torch.load(adapter.data)
        tensors = {
            (module_key(name), kind): stored[key] for key, name, kind in lora_tensors(stored)
        }
        for layer in self._layers:
            _load_layer(layer, slot, adapter, tensors)


def _load_layer(
    layer: _Layer, slot: int, adapter: Adapter, tensors: Mapping[tuple[str, str], torch.Tensor]
) -> None:
    matrices = layer.matrices
    ranks = []
    start = 0
    for number, part in enumerate(layer.parts):
        is_fused = part.key not in adapter.modules
        key = part.fused_key if is_fused else part.key
        width = _count(part.rows, part.fused_rows.stop - part.fused_rows.start)
        module = adapter.modules.get(key) if key else None
        ranks.append(module.rank if module else 0)
        if key and module:
            b = tensors[key, "B"][part.fused_rows if is_fused else ALL]
            scaled = take(b, 0, part.rows).T.float() * module.scale
            matrices.a[slot, number, : module.rank] = take(tensors[key, "A"], 1, layer.columns)
            matrices.b[slot, : module.rank, start : start + width] = scaled
        start += width
    matrices.ranks[slot] = torch.tensor(ranks)


def _count(index: Index, total: int) -> int:
    return len(range(total)[index]) if isinstance(index, slice) else len(index)
