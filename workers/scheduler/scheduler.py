"""Continuous batching: first come, first served, with chunked prefill mixed into decode steps."""

import logging
from array import array
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field

from foveate.workers.executor import Chunk, OutOfMemory, Step
from foveate.workers.scheduler.block_pool import BlockPool
from foveate.workers.scheduler.encoder_cache import EncoderCache
from foveate.workers.scheduler.interface import SchedulerInterface, SchedulerOutput
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.scheduler.step_limits import StepLimit

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    blocks: int
    block_size: int
    max_seqs: int
    max_tokens: int  # per step
    max_tiles: int  # encoded per step
    prefix_caching: bool
    tile_cache_bytes: int
    bytes_per_row: int
    rope_switch: int | None = None  # longer sequences use the long rope table


@dataclass(slots=True)
class _Budget:
    """The tokens and tiles that a step has left, and what has been scheduled so far."""

    tokens: int
    tiles: int
    scheduled: dict[Sequence, int] = field(default_factory=dict)
    pending_hashes: set[bytes] = field(default_factory=set)  # of blocks that are being prefilled


class Scheduler(SchedulerInterface):
    """Every sequence must fit the KV cache alone, so the oldest one can always advance."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.block_pool = BlockPool(config.blocks)
        self.encoder_cache = EncoderCache(config.tile_cache_bytes)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.token_limit = StepLimit(config.max_tokens)
        self.tile_limit = StepLimit(config.max_tiles)
        self._counters: Counter[str] = Counter()
        self._retries: deque[list[tuple[Sequence, int]]] = deque()  # halves of failed steps

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.block_pool.free(sequence.block_table)
        sequence.block_table = array("i")
        sequence.num_computed = 0
        for use in list(sequence.pins):
            self.encoder_cache.unpin(sequence.pins.pop(use))

    def schedule(self) -> SchedulerOutput | None:
        while self._retries:
            if retry := {s: count for s, count in self._retries.popleft() if s in self.running}:
                return self._make_output(retry)
        budget = _Budget(self.token_limit.value, self.tile_limit.value)
        self._schedule_running(budget)
        max_seqs = min(self.config.max_seqs, self.token_limit.value)
        while self.waiting and budget.tokens and len(self.running) < max_seqs:
            if not self._admit(next(iter(self.waiting)), budget):
                break
        return self._make_output(budget.scheduled) if budget.scheduled else None

    def commit(self, scheduled: SchedulerOutput) -> None:
        """Only now do other sequences see the step's blocks and tiles in the caches."""
        size = self.config.block_size
        self.token_limit.record_success()
        self.tile_limit.record_success()
        self._counters["encoder_tiles"] += len(scheduled.step.encode)
        self.encoder_cache.confirm_evicted(len(scheduled.step.evict))
        for sequence, count in scheduled.num_tokens.items():
            if sequence not in self.running:
                continue
            end = sequence.num_computed + count
            sequence.num_computed = end
            if end % size < count and self.config.prefix_caching:
                for block in range((end - count) // size, end // size):
                    block_hash = sequence.block_hash(block, size)
                    self.block_pool.cache(sequence.block_table[block], block_hash)
            if sequence.pins:
                self._unpin_used_tiles(sequence)

    def split(self, scheduled: SchedulerOutput) -> None:
        entries = list(scheduled.num_tokens.items())
        half = len(entries) // 2
        self._retries.extendleft([entries[half:], entries[:half]])

    def reset(self) -> None:
        self._retries.clear()
        for sequence in reversed(list(self.running)):
            self._requeue(sequence)
        self.block_pool = BlockPool(self.config.blocks)
        self.encoder_cache = EncoderCache(self.config.tile_cache_bytes)

    def shrink(self, scheduled: SchedulerOutput, error: OutOfMemory, permanent: bool) -> bool:
        unit = "tiles" if error.in_tower else "tokens"
        limit = self.tile_limit if error.in_tower else self.token_limit
        used = len(scheduled.step.encode) if error.in_tower else sum(scheduled.num_tokens.values())
        if not limit.halve(used, permanent):
            return False
        logger.warning(
            "A step of %d %s ran out of memory, so it is retried in steps of %d. If this recurs, "
            "lower max_num_batched_%s, gpu_memory_utilization or kv_cache_memory_bytes.",
            *(used, unit, limit.value, unit),
        )
        # The next step is scheduled afresh, and the idle tiles make room for it.
        self._retries.clear()
        for sequence in self.running:
            for use in [use for use, entry in sequence.pins.items() if not entry.encoded]:
                self.encoder_cache.unpin(sequence.pins.pop(use))
        self.encoder_cache.evict(all_idle=True)
        return True

    def fail(self, sequence: Sequence, out_of_memory: bool) -> None:
        # A NaN also corrupts the chunk's earlier KV entries, so no such block may be reused.
        computed = set(sequence.block_table[sequence.num_cached // self.config.block_size :])
        for block in computed:
            self.block_pool.uncache(block)
        self.remove(sequence)
        for other in reversed(list(self.running)):
            if not computed.isdisjoint(other.block_table):
                self._requeue(other)
        if out_of_memory:
            # It did not fit even the smallest step, so the step size was not the problem.
            self.token_limit.restore()
            self.tile_limit.restore()

    def stats(self) -> dict[str, float]:
        return {
            **self._counters,
            "kv_cache_usage_perc": 1 - self.block_pool.num_free / self.block_pool.size,
            "tile_cache_bytes": self.encoder_cache.used,
        }

    def _schedule_running(self, budget: _Budget) -> None:
        size = self.config.block_size
        if self.config.rope_switch is not None:
            for sequence in reversed(list(self.running)):
                if not sequence.long_rope and self._needs_long_rope(sequence):
                    self._requeue(sequence)  # recomputed with the long table, as Phi-3.5 does
        for index, sequence in enumerate(list(self.running)):
            start = sequence.num_computed
            is_decoding = start == len(sequence.token_ids) - 1 and start >= sequence.prompt_length
            if is_decoding and start % size and budget.tokens:  # its last block has room
                budget.tokens -= 1
                budget.scheduled[sequence] = 1
                continue
            if sequence not in self.running or not self._allocate_blocks(sequence):
                break  # it was preempted, and so was every later one
            # One token is reserved for each later sequence, so that a prefill stalls no decode.
            spare = budget.tokens - (len(self.running) - index - 1)
            self._schedule_tokens(sequence, max(spare, min(budget.tokens, 1)), budget)

    def _admit(self, sequence: Sequence, budget: _Budget) -> bool:
        """Moves a waiting sequence to `running`, if the step and the KV cache have room."""
        size = self.config.block_size
        length = len(sequence.token_ids)
        sequence.set_long_rope(self._needs_long_rope(sequence))
        hits = array("i")
        # The last token is always computed, for its logits.
        for index in range((length - 1) // size if self.config.prefix_caching else 0):
            block_hash = sequence.block_hash(index, size)
            if (block := self.block_pool.find(block_hash)) is not None:
                hits.append(block)
            elif block_hash in budget.pending_hashes:
                return False  # waiting for the block is cheaper than computing it twice
            else:
                break
        start = len(hits) * size
        needed = -(-length // size) - sum(map(self.block_pool.is_in_use, hits))
        needs_encoder = any(
            use.end > start and sequence.prompt.tiles[use.tile].key not in self.encoder_cache
            for use in sequence.prompt.tile_uses
        )
        if needed > self.block_pool.num_free or (needs_encoder and not budget.tiles):
            return False

        del self.waiting[sequence]
        self.running[sequence] = None
        for block in hits:
            self.block_pool.share(block)
        sequence.block_table = hits
        sequence.num_computed = start
        if not sequence.admitted_at:
            sequence.record_first_admission(start)
            if self.config.prefix_caching:
                self._counters.update(prefix_cache_queries=length, prefix_cache_hits=start)
        self._allocate_blocks(sequence)
        self._schedule_tokens(sequence, budget.tokens, budget)
        return True

    def _allocate_blocks(self, sequence: Sequence) -> bool:
        """Preempts the newest sequences if blocks run out. False if that reaches this one."""
        while len(sequence.block_table) * self.config.block_size < len(sequence.token_ids):
            if self.block_pool.num_free:
                sequence.block_table.append(self.block_pool.allocate())
                continue
            newest = next(reversed(self.running))
            self._counters["num_preemptions"] += 1
            self._requeue(newest)
            if newest is sequence:
                return False
        return True

    def _schedule_tokens(self, sequence: Sequence, max_tokens: int, budget: _Budget) -> None:
        start = sequence.num_computed
        end = min(len(sequence.token_ids), start + max_tokens)
        if start < sequence.prompt_length:
            end = self._pin_tiles(sequence, end, budget)
            if self.config.prefix_caching and self.waiting:
                size = self.config.block_size
                blocks = range(start // size, sequence.prompt_length // size)
                budget.pending_hashes.update(sequence.block_hash(block, size) for block in blocks)
        if end > start:
            budget.tokens -= end - start
            budget.scheduled[sequence] = end - start

    def _pin_tiles(self, sequence: Sequence, end: int, budget: _Budget) -> int:
        """Pins the tiles of the tokens up to `end`. Returns how far the tile budget reaches."""
        had_budget = budget.tiles > 0
        for index, use in enumerate(sequence.prompt.tile_uses):
            if use.start >= end:
                break
            if use.end <= sequence.num_computed or index in sequence.pins:
                continue
            tile = sequence.prompt.tiles[use.tile]
            is_cached = tile.key in self.encoder_cache
            if not is_cached:
                # A cached prefix can end inside a row of stitched tiles, which must then be
                # encoded together. Only then does a step exceed its tile budget.
                if not budget.tiles and (use.start > sequence.num_computed or not had_budget):
                    return max(use.start, sequence.num_computed)
                budget.tiles = max(budget.tiles - 1, 0)
            self._counters.update(mm_cache_queries=1, mm_cache_hits=int(is_cached))
            size = tile.rows * self.config.bytes_per_row
            sequence.pins[index] = self.encoder_cache.pin(tile.key, size)
        return end

    def _make_output(self, num_tokens: dict[Sequence, int]) -> SchedulerOutput:
        step = Step([], evict=self.encoder_cache.evict())
        sampled: list[Sequence] = []
        for sequence, count in num_tokens.items():
            token_ids = sequence.token_ids
            start = sequence.num_computed
            end = start + count
            chunk = Chunk(
                token_ids[start:end], start, sequence.block_table, None, sequence.long_rope
            )
            if start < sequence.prompt_length:
                chunk.image_rows = sequence.image_rows(count)
                _add_tiles_to_encode(sequence, step)
            if end == len(token_ids):
                sequence.sampling.add_row(
                    step.sampling, len(sampled), token_ids, sequence.prompt_length
                )
                step.sampled_chunks.append(len(step.chunks))
                sampled.append(sequence)
            step.chunks.append(chunk)
        return SchedulerOutput(step, num_tokens, sampled)

    def _unpin_used_tiles(self, sequence: Sequence) -> None:
        for use, entry in list(sequence.pins.items()):
            entry.encoded = True
            if sequence.prompt.tile_uses[use].end <= sequence.num_computed:
                self.encoder_cache.unpin(sequence.pins.pop(use))

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        switch = self.config.rope_switch
        return switch is not None and len(sequence.token_ids) > switch

    def _requeue(self, sequence: Sequence) -> None:
        """Frees a running sequence's blocks, and puts it first in line to be recomputed."""
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)


def _add_tiles_to_encode(sequence: Sequence, step: Step) -> None:
    for use, entry in sequence.pins.items():
        if not entry.encoded:
            tile = sequence.prompt.tiles[sequence.prompt.tile_uses[use].tile]
            step.encode[entry.slot] = tile.pixels
            step.tile_rows[entry.slot] = tile.rows
