"""Continuous batching that prepares and launches a step while the one before still runs.

The new step needs tokens that the host has not seen. So it names them by their place among the
running step's draws, and the device fills them in. An answer that turns out to have ended has one
token computed in vain, in a block that is still its own: the device runs steps in their order.
"""

from typing import NamedTuple, cast

from foveate.workers.engine.core import Batcher
from foveate.workers.scheduler.scheduler import Grants
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.step import NO_FINITE_SCORE, NO_TOKEN, RanksLost, Step, TwoPhaseExecutor


class _Flight(NamedTuple):
    granted: Grants
    drawn: dict[int, Sequence]  # by their places among the step's draws
    can_overlap: bool  # whether their next draws can be described before it lands


class OverlappingBatcher(Batcher):
    _flight: _Flight | None = None

    @property
    def busy(self) -> bool:
        return super().busy or self._flight is not None

    def step(self) -> None:
        try:
            if self._flight and not self._flight.can_overlap:
                self._land()
            if not (granted := self.scheduler.schedule()):
                self._land()
            elif self._losses:  # one step at a time, to find out which request is to blame
                self._land()
                self._run(granted, self.scheduler.tiles.evict())
            else:
                self._launch(granted, self.scheduler.tiles.evict())
        except RanksLost:
            self._forget_flight()
            self.scheduler.start_over()

    def _launch(self, granted: Grants, evict: list[int]) -> None:
        step, drawn = self._describe(granted, evict)
        error = self._try(cast(TwoPhaseExecutor, self.executor).launch, step, granted)
        self._land()
        if error is None:
            self._take_off(granted, step, drawn)
        else:
            self._recover(granted, evict, error)

    def _take_off(self, granted: Grants, step: Step, drawn: list[Sequence]) -> None:
        """The books move on as if the step were done. All of its inputs are known by now."""
        self._commit(granted, step)
        running = self.scheduler.running  # the last step's results may have ended some
        live, can_overlap = {}, True
        for row, sequence in enumerate(drawn):
            if sequence not in running:
                continue
            live[row], answer = sequence, self._answers[sequence][0]
            can_overlap &= answer.draws_unseen
            if len(sequence.token_ids) + 1 < answer.full_length:
                sequence.carried = -1 - row
        self._flight = _Flight(granted, live, can_overlap)

    def _land(self) -> None:
        """Waits for the running step, and delivers its tokens."""
        if (flight := self._forget_flight()) is None:
            return
        try:
            results = cast(TwoPhaseExecutor, self.executor).collect()
        except RanksLost as error:
            self._note_loss([sequence for sequence, _ in flight.granted], error)
            raise
        self._values["encoder_seconds"] += self.executor.encoder_seconds
        delivered = []
        for row, sequence in flight.drawn.items():
            if (sampled := results[row]).token_id != NO_TOKEN:
                delivered.append((sequence, sampled))
            elif sequence in self.scheduler.running:  # one that waits will be computed afresh
                self._fail(sequence, FloatingPointError(NO_FINITE_SCORE))
        self._deliver(delivered)

    def _forget_flight(self) -> _Flight | None:
        flight, self._flight = self._flight, None
        for sequence in flight.drawn.values() if flight else ():
            sequence.carried = None
        return flight
