"""The scheduler interface of `EngineCore`. Each of the two backends implements it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from foveate.workers.executor import OutOfMemory
from foveate.workers.scheduler.sequence import Sequence


class SchedulerOutput(NamedTuple):
    step: Any  # for the executor
    num_tokens: dict[Sequence, int]  # tokens scheduled per sequence, without its drafts
    sampled: list[Sequence]  # the sequence of each row of the logits
    drafts: Mapping[Sequence, list[int]] = {}

    @property
    def total_tokens(self) -> int:
        return sum(self.num_tokens.values()) + sum(map(len, self.drafts.values()))


class SchedulerInterface(ABC):
    running: Collection[Sequence]

    @property
    @abstractmethod
    def has_work(self) -> bool: ...

    @abstractmethod
    def add(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def remove(self, sequence: Sequence) -> None:
        """Frees a sequence in any state: finished, aborted, failed or already removed."""

    @abstractmethod
    def schedule(self) -> SchedulerOutput | None:
        """Chooses the next step. None if nothing can run yet."""

    @abstractmethod
    def commit(self, scheduled: SchedulerOutput) -> None:
        """Records that a step was launched without an error."""

    @abstractmethod
    def split(self, scheduled: SchedulerOutput) -> None:
        """Schedules the two halves of a step next, to find the sequence that makes it fail."""

    @abstractmethod
    def reset(self) -> None:
        """Called when the executor has lost its caches. Running sequences are recomputed."""

    def accept_draft(self, sequence: Sequence) -> None:
        """Records that a sequence's last token was a draft, so its keys and values are computed."""
        raise NotImplementedError

    def expects_drafts(self, scheduled: SchedulerOutput) -> bool:
        """Whether the next step would have good drafts, if it knew this step's tokens."""
        return False

    def shrink(self, scheduled: SchedulerOutput, error: OutOfMemory, permanent: bool) -> bool:
        """Makes later steps smaller than one that ran out of memory. False if it cannot."""
        return False

    def fail(self, sequence: Sequence, out_of_memory: bool) -> None:
        """Removes a sequence that made a step fail."""
        self.remove(sequence)

    def stats(self) -> dict[str, float]:
        """Counters and gauges by their names in `engine/stats.py`. Called from any thread."""
        return {}
