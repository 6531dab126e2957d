"""One step of continuous batching, from the scheduler's grant to the callers' streams."""

from foveate.workers.batching import Batching
from foveate.workers.detokenizer import TokenTexts
from foveate.workers.scheduler import Scheduler
from foveate.workers.sequence import Sequence
from foveate.workers.step import Chunk, EngineStopped, Executor, RanksLost, Step

Grants = list[tuple[Sequence, int]]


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

    def _run(self, granted: Grants, evict: list[int]) -> None:
        """If a step fails, its halves are run apart, down to the request that is at fault."""
        granted = [grant for grant in granted if grant[0] in self._answers]
        if not granted:
            return
        suspected = self._losses and any(self._is_suspect(sequence) for sequence, _ in granted)
        if (suspected and len(granted) > 1) or not self._attempt(granted, evict):
            self._run(granted[: len(granted) // 2], evict)
            self._run(granted[len(granted) // 2 :], evict)

    def _attempt(self, granted: Grants, evict: list[int]) -> bool:
        """False if it failed, and which request caused that is still open."""
        step = self._describe(granted, evict)
        self._note_step(sequence for sequence, _ in granted if not sequence.generated)
        try:
            results = iter(self.executor.execute(step))
        except EngineStopped:
            raise
        except RanksLost as error:
            self._note_loss([sequence for sequence, _ in granted], error)
            raise
        except Exception as error:
            if len(granted) == 1:
                self._fail(granted[0][0], error)
            return len(granted) == 1
        self._values["encoder_tiles"] += len(step.encode)
        self._values["encoder_seconds"] += self.executor.encoder_seconds
        self._histograms["iteration_tokens_total"].add(sum(count for _, count in granted))
        for sequence, count in granted:
            self.scheduler.commit(sequence, count)
        for (sequence, _), chunk in zip(granted, step.chunks, strict=True):
            if chunk.draw is not None:
                self._deliver(sequence, next(results))
        return True

    def _describe(self, granted: Grants, evict: list[int]) -> Step:
        step = Step([], evict=evict)
        for sequence, count in granted:
            start, prompt = sequence.computed, sequence.prompt
            for use, entry in sequence.pins.items():
                if not entry.encoded:
                    tile = prompt.tiles[prompt.tile_uses[use].tile]
                    step.encode[entry.slot], step.tile_rows[entry.slot] = tile.pixels, tile.rows
            draw = self._answers[sequence][0].draw() if count == sequence.pending else None
            tokens = sequence.token_ids[start : start + count]
            rows = sequence.image_rows(count)
            step.chunks.append(
                Chunk(tokens, start, sequence.blocks, rows, sequence.long_rope, draw)
            )
        return step
