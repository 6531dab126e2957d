"""Runs a step's items through the vision tower, and keeps their rows by encoder cache slot."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from foveate.models.families.base import CapturableModel, Model
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device
from foveate.models.lora import NO_LORA
from foveate.models.parallel import TPGroup
from foveate.workers.executor import Step, separator_slot
from foveate.workers.runner.cuda_graphs import CudaGraphCapturer, Graphs, Inputs
from foveate.workers.runner.padding import next_size, tile_sizes
from foveate.workers.transfers import upload_joined


class TowerRunner:
    def __init__(self, model: Model, kernels: Kernels, tp_group: TPGroup) -> None:
        self._model = model
        self._kernels = kernels
        self._tp_group = tp_group
        self.rows: dict[int, Tensor] = {}  # each [rows, row width]
        self.embed_separators(NO_LORA)
        self.graphs = Graphs("encoder rows", partial(_run, model), kernels, tp_group)

    def embed_separators(self, lora_slot: int) -> None:
        self._use_adapter(lora_slot)
        with current_device(self._kernels.device):
            separators = self._model.embed_separators()
        if separators is not None:
            self.rows[separator_slot(lora_slot)] = separators

    def capture_graphs(self, capturer: CudaGraphCapturer, max_tiles: int) -> bool:
        """Returns False if they failed."""
        if not isinstance(self._model, CapturableModel):
            return True
        sizes = [tiles * self._model.config.rows_per_tile for tiles in tile_sizes(max_tiles)]
        return self.graphs.capture(capturer, sizes, self._examples)

    def encode(self, step: Step) -> None:
        """A step's items go through the tower across requests: one packed batch an adapter."""
        batches: defaultdict[int, list[int]] = defaultdict(list)
        for slot in step.encode:
            batches[step.item_lora_slots.get(slot, NO_LORA)].append(slot)
        for lora_slot, slots in batches.items():
            self._use_adapter(lora_slot)
            self._keep(*self._encode_own(step, slots))
        if self._tp_group.size > 1:
            self._share(step)

    def _use_adapter(self, lora_slot: int) -> None:
        if lora := self._model.decoder.lora:
            lora.tower_slot.fill_(lora_slot)

    def _encode_own(self, step: Step, slots: list[int]) -> tuple[dict[int, int], Tensor]:
        # Sorted, since neighbours of one type and shape share their launches.
        own = [(slot, step.encode[slot]) for slot in slots]
        ordered = sorted(own, key=lambda item: (item[1].dtype.str, item[1].shape))
        # Keeps the dtype: 8-bit pixels are a quarter of the traffic of normalised ones.
        sent = upload_joined({str(slot): pixels for slot, pixels in ordered}, self._kernels.device)
        items = list(sent.values())
        counts = {slot: step.item_rows[slot] for slot, _ in ordered}
        total = sum(counts.values())
        if (size := next_size(self.graphs.sizes, total)) is None:
            return counts, self._model.encode(items)
        rows = self.graphs.replay(size, self._inputs(items))
        assert rows is not None
        return counts, rows[:total]

    def _share(self, step: Step) -> None:
        """Gives every rank every item's rows: each adds its own to zeros, in one all-reduce."""
        counts = list(step.item_rows.values())
        shape = (sum(counts), self._model.decoder.config.image_row_width)
        joined = torch.zeros(shape, dtype=self._kernels.dtype, device=self._kernels.device)
        parts = dict(zip(step.item_rows, joined.split(counts), strict=True))
        if own := list(step.encode):
            torch._foreach_copy_([parts[slot] for slot in own], [self.rows[slot] for slot in own])
        self._keep(step.item_rows, self._tp_group.all_reduce(joined))

    def _keep(self, counts: dict[int, int], rows: Tensor) -> None:
        """Copies, in one launch, so that evicting one item frees its memory."""
        parts = rows.split(list(counts.values()))
        copies = [part.new_empty(part.shape) for part in parts]
        torch._foreach_copy_(copies, parts)
        self.rows.update(zip(counts, copies, strict=True))

    def _inputs(self, items: Sequence[Tensor]) -> Inputs:
        assert isinstance(self._model, CapturableModel)
        return self._model.tower_inputs(items)

    def _examples(self, size: int) -> Iterator[Inputs]:
        assert isinstance(self._model, CapturableModel)
        config = self._model.config
        side = config.tower.tile_size
        tile = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
        items = list(upload_joined({"tile": tile}, self._kernels.device).values())
        inputs = self._inputs(items * (size // config.rows_per_tile))
        yield {name: torch.zeros_like(value) for name, value in inputs.items()}
        yield inputs


def _run(model: Model, inputs: Inputs) -> Tensor:
    """Not a method: a reference cycle through the graphs would delay freeing the weights."""
    assert isinstance(model, CapturableModel)
    return model.run_tower(inputs)
