"""Static batching for the transformers backend: a batch starts together and runs to its end."""

import itertools
import time
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveate.workers.hf_backend.model_runner import GenerateStep
from foveate.workers.scheduler.interface import SchedulerInterface, SchedulerOutput
from foveate.workers.scheduler.sequence import Sequence

# No request can join a running batch, so an idle engine waits while requests keep arriving.
_QUIET_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 0.5


class StaticBatchScheduler(SchedulerInterface):
    def __init__(self, max_rows: int, max_prompt_tokens: int, pad_id: int | None) -> None:
        self._max_rows = max_rows
        self._max_prompt_tokens = max_prompt_tokens  # with padding; a longer prompt runs alone
        self._pad_id = pad_id  # None for a model that takes no attention mask
        self.running: set[Sequence] = set()  # unfinished, in the batch or in a retry
        self._waiting: dict[Sequence, float] = {}  # with the time of arrival
        self._retries: deque[list[Sequence]] = deque()  # parts of batches that failed
        self._batch: list[Sequence] = []  # a finished sequence keeps its row, which is not read
        self._steps_done = 0

    @property
    def has_work(self) -> bool:
        return bool(self._batch or self.running or self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = time.monotonic()

    def remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self.running.discard(sequence)

    def schedule(self) -> SchedulerOutput | None:
        if self._batch and self.running.isdisjoint(self._batch):
            self._batch = []
            return SchedulerOutput(GenerateStep(), {}, [])  # frees the batch's KV cache
        if not self._batch:
            self._batch = self._next_batch()
            self._steps_done = 0
        if not self._batch:
            time.sleep(_QUIET_SECONDS / 10)
            return None
        return self._make_output()

    def commit(self, scheduled: SchedulerOutput) -> None:
        self._steps_done += 1

    def split(self, scheduled: SchedulerOutput) -> None:
        unfinished = [sequence for sequence in self._batch if sequence in self.running]
        half = len(unfinished) // 2
        self._retries.extendleft([unfinished[half:], unfinished[:half]])
        self._batch = []

    def reset(self) -> None:
        self._retries.appendleft(self._batch)
        self._batch = []

    def _next_batch(self) -> list[Sequence]:
        while self._retries:
            if batch := [seq for seq in self._retries.popleft() if seq in self.running]:
                return batch
        arrivals = self._waiting.values()
        is_quiet = time.monotonic() - next(reversed(arrivals)) > _QUIET_SECONDS
        is_due = time.monotonic() - next(iter(arrivals)) > _LONGEST_WAIT_SECONDS
        if not (is_quiet or is_due or len(arrivals) >= self._max_rows):
            return []
        batch = [next(iter(self._waiting))]
        for sequence in itertools.islice(self._waiting, 1, None):
            if self._fits([*batch, sequence]):
                batch.append(sequence)
        for sequence in batch:
            del self._waiting[sequence]
            sequence.record_first_admission(num_cached=0)
        self.running.update(batch)
        return batch

    def _fits(self, batch: list[Sequence]) -> bool:
        lengths = {sequence.prompt_length for sequence in batch}
        shapes = _input_shapes(batch[0])
        return (
            len(batch) <= self._max_rows
            and len(batch) * max(lengths) <= self._max_prompt_tokens
            and (len(lengths) == 1 or (self._pad_id is not None and "attention_mask" in shapes))
            and bool(shapes)
            and shapes == _input_shapes(batch[-1])
        )

    def _make_output(self) -> SchedulerOutput:
        batch = self._batch
        done = self._steps_done
        # A retried batch is first fed the tokens that it already has, without sampling.
        sampled = {
            row: sequence
            for row, sequence in enumerate(batch)
            if sequence in self.running and len(sequence.token_ids) == sequence.prompt_length + done
        }
        step = GenerateStep(sampled_rows=list(sampled))
        if done:
            step.token_ids = [
                seq.token_ids[min(seq.prompt_length + done, len(seq.token_ids)) - 1]
                for seq in batch
            ]
        else:
            step.inputs = _collate(batch, self._pad_id or 0)
            step.max_new_tokens = max(seq.max_length - seq.prompt_length for seq in batch)
        num_tokens = {sequence: 1 if done else sequence.prompt_length for sequence in batch}
        return SchedulerOutput(step, num_tokens, list(sampled.values()))


def _is_per_token(value: Tensor, sequence: Sequence) -> bool:
    return value.shape == (1, sequence.prompt_length)


def _input_shapes(sequence: Sequence) -> dict[str, object]:
    """The shapes that all rows of a batch must share. Empty if the inputs cannot be batched."""
    inputs = sequence.prompt.model_inputs
    if not all(isinstance(value, Tensor) and value.ndim for value in inputs.values()):
        return {}
    return {name: _is_per_token(x, sequence) or x.shape[1:] for name, x in inputs.items()}


def _collate(batch: list[Sequence], pad_id: int) -> dict[str, Any]:
    first_inputs = batch[0].prompt.model_inputs
    if len(batch) == 1:
        return dict(first_inputs)
    longest = max(sequence.prompt_length for sequence in batch)

    def left_padded(name: str, sequence: Sequence) -> Tensor:
        value: Tensor = sequence.prompt.model_inputs[name]
        left = longest - sequence.prompt_length if _is_per_token(value, sequence) else 0
        return functional.pad(value, (left, 0), value=pad_id if name == "input_ids" else 0)

    return {name: torch.cat([left_padded(name, seq) for seq in batch]) for name in first_inputs}
