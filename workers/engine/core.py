"""One step of continuous batching, from the scheduler's grant to the callers' streams."""

import logging
import traceback
from collections.abc import Callable
from operator import itemgetter
from typing import TypeVar

from foveate.workers.engine.batching import Batching
from foveate.workers.engine.detokenizer import TokenTexts
from foveate.workers.scheduler.scheduler import Grants, Scheduler
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.step import Chunk, EngineStopped, Executor, OutOfMemory, RanksLost, Step

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class Batcher(Batching):
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        texts: TokenTexts,
        eos_ids: frozenset[int],
        max_model_len: int,
    ) -> None:
        super().__init__(executor, texts, eos_ids, max_model_len)
        self.scheduler = scheduler

    def step(self) -> None:
        if granted := self.scheduler.schedule():
            try:
                self._run(granted, self.scheduler.tiles.evict())
            except RanksLost:
                self.scheduler.start_over()

    def readings(self) -> dict[str, float]:
        scheduler = self.scheduler
        return {
            **scheduler.lookups,
            "num_preemptions": scheduler.preemptions,
            "kv_cache_usage_perc": 1 - scheduler.pool.free / scheduler.pool.size,
            "tile_cache_bytes": scheduler.tiles.used,
        }

    def _running(self) -> list[Sequence]:
        return list(self.scheduler.running)

    def _enqueue(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.scheduler.distrust(sequence)
        if isinstance(error, OutOfMemory) or isinstance(error.__cause__, OutOfMemory):
            # Even the smallest step was too much for it, so the others' steps were not too large.
            self.scheduler.token_limit.restore()
            self.scheduler.tile_limit.restore()
        super()._fail(sequence, error)

    def _run(self, granted: Grants, evict: list[int]) -> bool:
        """False if the grants that were left are taken back, to be scheduled in smaller steps."""
        granted = [grant for grant in granted if grant[0] in self.scheduler.running]
        if not granted:
            return True
        if len(granted) > 1 and self._losses and any(self._is_suspect(s) for s, _ in granted):
            return self._run_halves(granted, evict)
        step, drawn = self._describe(granted, evict)
        results = self._try(self.executor.execute, step, granted)
        if isinstance(results, Exception):
            return self._recover(granted, evict, results)
        self._values["encoder_seconds"] += self.executor.encoder_seconds
        self._commit(granted, step)
        self._deliver(zip(drawn, results, strict=True))
        return True

    def _run_halves(self, granted: Grants, evict: list[int]) -> bool:
        half = len(granted) // 2
        return self._run(granted[:half], evict) and self._run(granted[half:], evict)

    def _try(self, run: Callable[[Step], _T], step: Step, granted: Grants) -> _T | Exception:
        """Returns the error, if it is one that leaves the executor's caches whole."""
        try:
            return run(step)
        except EngineStopped:
            raise
        except RanksLost as error:
            # Where a smaller step is left to try, no request is under suspicion yet.
            is_cured = self._shrink(granted, error.__cause__, for_good=True)
            self._note_loss([] if is_cured else [sequence for sequence, _ in granted], error)
            raise
        except Exception as error:
            # Its frames hold the step's tensors, and the next attempt needs that memory.
            for each in filter(None, (error, error.__cause__)):
                traceback.clear_frames(each.__traceback__)
            return error

    def _recover(self, granted: Grants, evict: list[int], error: Exception) -> bool:
        """A step that was too large shrinks. Any other is halved, down to the request at fault."""
        if self._shrink(granted, error):
            self.scheduler.take_back()
            return False
        if len(granted) > 1:
            return self._run_halves(granted, evict)
        if granted[0][0] in self.scheduler.running:
            self._fail(granted[0][0], error)
        return True

    def _shrink(self, granted: Grants, error: BaseException | None, for_good: bool = False) -> bool:
        if not isinstance(error, OutOfMemory):
            return False
        if error.in_tower:
            tiles = {e.slot for s, _ in granted for e in s.pins.values() if not e.encoded}
            limit, used, unit = self.scheduler.tile_limit, len(tiles), "tiles"
        else:
            limit, used, unit = self.scheduler.token_limit, sum(n for _, n in granted), "tokens"
        if not limit.halve(used, for_good):
            return False
        logger.warning(
            "A step of %d %s ran out of memory, so it is retried in steps of %d. If this recurs, "
            "lower max_num_batched_%s, gpu_memory_utilization or kv_cache_memory_bytes.",
            *(used, unit, limit.value, unit),
        )
        return True

    def _commit(self, granted: Grants, step: Step) -> None:
        self._values["encoder_tiles"] += len(step.encode)
        self._histograms["iteration_tokens_total"].add(sum(map(itemgetter(1), granted)))
        self.scheduler.token_limit.note_success()
        self.scheduler.tile_limit.note_success()
        self.scheduler.commit(granted)

    def _describe(self, granted: Grants, evict: list[int]) -> tuple[Step, list[Sequence]]:
        """The step, and the sequences that draw a token in it."""
        step, drawn = Step([], evict=evict), []
        for sequence, count in granted:
            start, draw, rows = sequence.computed, None, None
            if sequence.is_decoding():
                tokens, is_last = [sequence.carried or sequence.token_ids[start]], True
            else:
                self._note_step([sequence])
                _ask_for_tiles(sequence, step)
                tokens, rows = sequence.tokens(start, start + count), sequence.image_rows(count)
                is_last = count == sequence.pending
            if is_last:
                draw = self._answers[sequence][0].draw()
                drawn.append(sequence)
            step.chunks.append(
                Chunk(tokens, start, sequence.blocks, rows, sequence.long_rope, draw)
            )
        return step, drawn


def _ask_for_tiles(sequence: Sequence, step: Step) -> None:
    prompt = sequence.prompt
    for use, entry in sequence.pins.items():
        if not entry.encoded:
            tile = prompt.tiles[prompt.tile_uses[use].tile]
            step.encode[entry.slot], step.tile_rows[entry.slot] = tile.pixels, tile.rows
