"""Batching for the transformers back end: requests start together, and a batch runs to its end."""

import itertools
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveate.workers.engine.batching import Batching
from foveate.workers.engine.detokenizer import TokenTexts
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.hf_backend.model_runner import GenerateStep
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.step import EngineStopped, Executor, RanksLost

# Nobody can join a running batch, so an idle engine waits while requests keep arriving.
_QUIET_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 0.5


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchLimits:
    rows: int
    prompt_tokens: int  # with padding; a longer prompt runs alone
    pad_id: int | None  # None for a model that cannot be told what is padding


class GenerateBatcher(Batching):
    def __init__(
        self,
        limits: BatchLimits,
        executor: Executor,
        texts: TokenTexts,
        eos_ids: frozenset[int],
        max_model_len: int,
    ) -> None:
        super().__init__(executor, texts, eos_ids, max_model_len)
        self._limits = limits
        self._waiting: dict[Sequence, float] = {}  # since when
        self._retries: deque[list[Sequence]] = deque()  # parts of batches that failed
        self._rows: list[Sequence] = []
        self._steps = 0  # that the running batch has made

    def step(self) -> None:
        if not self._rows:
            self._rows, self._steps = self._next_batch(), 0
        if not self._rows:
            time.sleep(_QUIET_SECONDS / 10)
            return
        self._advance()
        if self._rows and not self._unfinished():
            self._end_batch()

    def drop(self, handle: RequestHandle) -> None:
        super().drop(handle)
        if self._rows and not self._unfinished():
            self._end_batch()

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting[sequence] = time.monotonic()

    def _release(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)  # in a batch, its row runs on and is not read

    def _running(self) -> list[Sequence]:
        return list(self._rows)

    def _unfinished(self) -> list[Sequence]:
        return [sequence for sequence in self._rows if sequence in self._answers]

    def _next_batch(self) -> list[Sequence]:
        while self._retries:
            if rows := [row for row in self._retries.popleft() if row in self._answers]:
                return rows
        now, arrivals = time.monotonic(), self._waiting.values()
        is_quiet = now - next(reversed(arrivals)) > _QUIET_SECONDS
        is_due = now - next(iter(arrivals)) > _LONGEST_WAIT_SECONDS
        if not (is_quiet or is_due or len(arrivals) >= self._limits.rows):
            return []
        rows = [next(iter(self._waiting))]
        for sequence in itertools.islice(self._waiting, 1, None):
            if self._fits([*rows, sequence]):
                rows.append(sequence)
        for sequence in rows:
            del self._waiting[sequence]
            sequence.cached = 0
        return rows

    def _fits(self, rows: list[Sequence]) -> bool:
        limits, lengths = self._limits, {row.prompt_length for row in rows}
        shapes = _shapes(rows[0])
        return (
            len(rows) <= limits.rows
            and len(rows) * max(lengths) <= limits.prompt_tokens
            and (len(lengths) == 1 or (limits.pad_id is not None and "attention_mask" in shapes))
            and bool(shapes)
            and shapes == _shapes(rows[-1])
        )

    def _longest_answer(self, rows: list[Sequence]) -> int:
        return max(self._answers[row][0].max_tokens for row in rows)

    def _advance(self) -> None:
        rows, done = self._rows, self._steps
        # After a failure, rows are led through the tokens that they already have.
        drawn = {n: r for n, r in enumerate(rows) if r in self._answers and r.generated == done}
        draws = {number: self._answers[row][0].draw() for number, row in drawn.items()}
        if done:
            step = GenerateStep(tokens=[self._token(row, done - 1) for row in rows], draws=draws)
        else:
            self._note_step(rows)
            inputs, longest = _collate(rows, self._limits.pad_id or 0), self._longest_answer(rows)
            step = GenerateStep(inputs=inputs, max_new_tokens=longest, draws=draws)
        try:
            results = self.executor.execute(step)
        except EngineStopped:
            raise
        except Exception as error:
            self._retry(error)
            return
        self._steps += 1
        self._deliver(zip(drawn.values(), results, strict=True))

    def _token(self, row: Sequence, step: int) -> int:
        return row.token_ids[min(row.prompt_length + step, len(row.token_ids) - 1)]

    def _retry(self, error: Exception) -> None:
        """Halves run apart, down to the request that is at fault."""
        rows, alone, self._rows = self._unfinished(), len(self._rows) == 1, []
        if isinstance(error, RanksLost):
            self._note_loss(rows, error)
            suspected = any(map(self._is_suspect, rows))
            self._retries.extendleft([[row] for row in reversed(rows)] if suspected else [rows])
        elif alone:
            self._fail(rows[0], error)
        else:
            self._retries.extendleft([rows[len(rows) // 2 :], rows[: len(rows) // 2]])

    def _end_batch(self) -> None:
        """Frees its KV cache."""
        self._rows = []
        try:
            self.executor.execute(GenerateStep())
        except RanksLost as error:
            self._note_loss([], error)


def _is_by_token(value: Tensor, row: Sequence) -> bool:
    return value.shape == (1, row.prompt_length)


def _shapes(row: Sequence) -> dict[str, object]:
    """What rows of one batch must share. Empty for inputs that cannot be joined."""
    inputs = row.prompt.model_inputs
    if not all(isinstance(value, Tensor) and value.ndim for value in inputs.values()):
        return {}
    return {name: _is_by_token(value, row) or value.shape[1:] for name, value in inputs.items()}


def _collate(rows: list[Sequence], pad_id: int) -> dict[str, Any]:
    if len(rows) == 1:
        return dict(rows[0].prompt.model_inputs)
    longest = max(row.prompt_length for row in rows)

    def padded(name: str, row: Sequence) -> Tensor:
        value: Tensor = row.prompt.model_inputs[name]
        left = longest - row.prompt_length if _is_by_token(value, row) else 0
        return functional.pad(value, (left, 0), value=pad_id if name == "input_ids" else 0)

    return {n: torch.cat([padded(n, row) for row in rows]) for n in rows[0].prompt.model_inputs}
