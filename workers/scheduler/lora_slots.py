"""Assigns LoRA adapters to the runner's slots."""

from collections import OrderedDict
from collections.abc import Iterable

from foveate.models.lora import Adapter
from foveate.workers.executor import Step
from foveate.workers.scheduler.sequence import Sequence


class LoraSlotAllocator:
    """An adapter stays in its slot until another needs it, least recently used first."""

    def __init__(self, slots: int) -> None:
        self._capacity = slots
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest
        self._pending: dict[int, Adapter] = {}  # assigned, and not yet loaded

    def assign(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """Sets the sequence's slot. False if running sequences use all slots."""
        adapter = sequence.adapter
        if adapter is None:
            return True
        if adapter.digest not in self._slots:
            slot = len(self._slots)
            if slot == self._capacity:
                in_use = {other.lora_slot for other in running}
                idle = next((key for key, one in self._slots.items() if one not in in_use), None)
                if idle is None:
                    return False
                slot = self._slots.pop(idle)
            self._slots[adapter.digest] = slot
            self._pending[slot] = adapter
        self._slots.move_to_end(adapter.digest)
        sequence.lora_slot = self._slots[adapter.digest]
        return True

    def add_loads(self, step: Step) -> None:
        """Only those that the step uses, so that a failed load fails no other request."""
        for chunk in step.chunks if self._pending else ():
            if adapter := self._pending.get(chunk.lora_slot):
                step.load_adapters[chunk.lora_slot] = adapter

    def confirm_loaded(self, step: Step) -> None:
        for slot in step.load_adapters:
            del self._pending[slot]
