"""Continuous batching: first come, first served, with chunked prefill mixed into decode steps."""

import logging
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field

from foveate.workers.drafts.policy import DraftPolicy
from foveate.workers.executor import OutOfMemory
from foveate.workers.scheduler.draft_scheduler import DraftScheduler
from foveate.workers.scheduler.encoder_cache import EncoderCache
from foveate.workers.scheduler.interface import SchedulerInterface, SchedulerOutput
from foveate.workers.scheduler.kv_cache_manager import KVCacheManager
from foveate.workers.scheduler.lora_slots import LoraSlotAllocator
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.scheduler.state_manager import StateManager
from foveate.workers.scheduler.step_budget import StepBudget
from foveate.workers.scheduler.step_builder import make_output
from foveate.workers.scheduler.step_limits import StepLimit

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    blocks: int  # for each KV cache group
    block_size: int
    max_seqs: int
    max_tokens: int  # per step
    max_encoder_rows: int  # per step
    prefix_caching: bool
    tile_cache_bytes: int
    bytes_per_row: int
    rope_switch: int | None = None  # longer sequences use the long rope table
    windows: tuple[int | None, ...] = (None,)  # of each KV cache group
    state_slots: int = 0  # for a model with recurrent layers
    max_loras: int = 0
    draft_policy: DraftPolicy = field(default_factory=DraftPolicy)


class Scheduler(SchedulerInterface):
    """Every sequence must fit the KV cache alone, so the oldest one can always advance."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self._make_caches()
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.token_limit = StepLimit(config.max_tokens)
        self.encoder_limit = StepLimit(config.max_encoder_rows)
        self._drafts = DraftScheduler(config.draft_policy, config.rope_switch)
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
        self.kv_cache.free(sequence)
        for use in list(sequence.pins):
            self.encoder_cache.unpin(sequence.pins.pop(use))

    def schedule(self) -> SchedulerOutput | None:
        if self._states:
            self._states.start_step()
        while self._retries:
            if retry := {s: count for s, count in self._retries.popleft() if s in self.running}:
                return self._make_output(retry, {})
        budget = StepBudget(self.token_limit.value, self.encoder_limit.value)
        self._schedule_running(budget)
        max_seqs = min(self.config.max_seqs, self.token_limit.value)
        while self.waiting and budget.tokens and len(self.running) < max_seqs:
            if not self._admit(next(iter(self.waiting)), budget):
                break
        if not budget.scheduled:
            return None
        drafts = self._drafts.schedule(budget.scheduled, budget.tokens, self.kv_cache)
        return self._make_output(budget.scheduled, drafts)

    def commit(self, scheduled: SchedulerOutput) -> None:
        """Only now do other sequences see the step's blocks and items in the caches."""
        size = self.config.block_size
        self.token_limit.record_success()
        self.encoder_limit.record_success()
        self._counters["encoder_tiles"] += len(scheduled.step.encode)
        self.encoder_cache.confirm_evicted(len(scheduled.step.evict))
        self._lora_slots.confirm_loaded(scheduled.step)
        for sequence, count in scheduled.num_tokens.items():
            if sequence not in self.running:
                continue
            end = sequence.num_computed + count
            sequence.num_computed = end
            if end % size < count and self.config.prefix_caching:
                self.kv_cache.cache(sequence, end - count, end)
            if self._states:
                self._states.advance(sequence)
            if sequence.pins:
                self._unpin_used_items(sequence)

    def accept_draft(self, sequence: Sequence) -> None:
        end = sequence.num_computed + 1
        sequence.num_computed = end
        if self.config.prefix_caching:
            self.kv_cache.cache(sequence, end - 1, end)
        if self._states:
            self._states.advance(sequence)

    def expects_drafts(self, scheduled: SchedulerOutput) -> bool:
        return self._drafts.is_worth_waiting(scheduled.sampled)

    def split(self, scheduled: SchedulerOutput) -> None:
        entries = list(scheduled.num_tokens.items())
        if len(entries) == 1:
            for sequence in scheduled.drafts:
                sequence.drafter = None  # its drafts may be what fails
        half = len(entries) // 2
        self._retries.extendleft([entries[half:], entries[:half]])

    def reset(self) -> None:
        self._retries.clear()
        for sequence in reversed(list(self.running)):
            self._requeue(sequence)
        self._make_caches()

    def shrink(self, scheduled: SchedulerOutput, error: OutOfMemory, permanent: bool) -> bool:
        limit = self.encoder_limit if error.in_tower else self.token_limit
        rows = scheduled.step.item_rows.values()
        used = sum(rows) if error.in_tower else scheduled.total_tokens
        # An item cannot be split, so a smaller budget helps only if it leaves out another.
        if error.in_tower and len(rows) < 2:
            return False
        if not limit.halve(used, permanent, min(rows) if error.in_tower else 1):
            return False
        unit, option = ("encoder rows", "tiles") if error.in_tower else ("tokens", "tokens")
        logger.warning(
            "A step of %d %s ran out of memory, so it is retried in steps of %d. If this recurs, "
            "lower max_num_batched_%s, gpu_memory_utilization or kv_cache_memory_bytes.",
            *(used, unit, limit.value, option),
        )
        # The next step is scheduled afresh, and the idle items make room for it.
        self._retries.clear()
        for sequence in self.running:
            for use in [use for use, entry in sequence.pins.items() if not entry.encoded]:
                self.encoder_cache.unpin(sequence.pins.pop(use))
        self.encoder_cache.evict(all_idle=True)
        return True

    def fail(self, sequence: Sequence, out_of_memory: bool) -> None:
        # A NaN also corrupts the chunk's earlier KV entries, so no such block may be reused.
        computed = self.kv_cache.uncache(sequence)
        self.remove(sequence)
        for other in reversed(list(self.running)):
            if self.kv_cache.holds_any(other, computed):
                self._requeue(other)
        if out_of_memory:
            # It did not fit even the smallest step, so the step size was not the problem.
            self.token_limit.restore()
            self.encoder_limit.restore()

    def stats(self) -> dict[str, float]:
        return {
            **self._counters,
            "kv_cache_usage_perc": 1 - self.kv_cache.pool.num_free / self.kv_cache.pool.size,
            "tile_cache_bytes": self.encoder_cache.used,
        }

    def _make_caches(self) -> None:
        config = self.config
        self._states = None
        if config.state_slots:
            self._states = StateManager(
                config.state_slots, config.block_size, config.prefix_caching
            )
        self.kv_cache = KVCacheManager(
            config.blocks,
            config.block_size,
            config.windows,
            config.max_tokens,
            self._states,
        )
        self.encoder_cache = EncoderCache(config.tile_cache_bytes)
        self._lora_slots = LoraSlotAllocator(config.max_loras)

    def _make_output(
        self, num_tokens: dict[Sequence, int], drafts: dict[Sequence, list[int]]
    ) -> SchedulerOutput:
        output = make_output(num_tokens, drafts, self.encoder_cache.evict())
        self._lora_slots.add_loads(output.step)
        if self._states:
            for chunk, (sequence, count) in zip(
                output.step.chunks, num_tokens.items(), strict=True
            ):
                chunk.states = self._states.plan(sequence, chunk.start + count, chunk.num_drafts)
        return output

    def _schedule_running(self, budget: StepBudget) -> None:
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

    def _admit(self, sequence: Sequence, budget: StepBudget) -> bool:
        """Moves a waiting sequence to `running`, if the step and the KV cache have room."""
        if not self._lora_slots.assign(sequence, self.running):
            return False
        sequence.set_long_rope(self._needs_long_rope(sequence))
        prefix = (
            self.kv_cache.find_prefix(sequence, budget.pending_hashes)
            if self.config.prefix_caching and not sequence.needs_prompt_logprobs
            else self.kv_cache.no_prefix()
        )
        if prefix is None:
            return False  # waiting for a block is cheaper than computing it twice
        start = prefix.length
        needs_encoder = any(
            use.end > start and sequence.prompt.items[use.item].key not in self.encoder_cache
            for use in sequence.prompt.item_uses
        )
        if needs_encoder and budget.encoder_rows <= 0:
            return False
        if not self.kv_cache.admit(sequence, prefix):
            return False

        del self.waiting[sequence]
        self.running[sequence] = None
        if not sequence.admitted_at:
            sequence.record_first_admission(start)
            if self.config.prefix_caching:
                length = len(sequence.token_ids)
                self._counters.update(prefix_cache_queries=length, prefix_cache_hits=start)
        self._schedule_tokens(sequence, budget.tokens, budget)
        return True

    def _allocate_blocks(self, sequence: Sequence) -> bool:
        """Preempts the newest sequences if blocks run out. False if that reaches this one."""
        while not self.kv_cache.allocate(sequence):
            newest = next(reversed(self.running))
            self._counters["num_preemptions"] += 1
            self._requeue(newest)
            if newest is sequence:
                return False
        return True

    def _schedule_tokens(self, sequence: Sequence, max_tokens: int, budget: StepBudget) -> None:
        start = sequence.num_computed
        end = min(len(sequence.token_ids), start + max_tokens)
        if start < sequence.prompt_length:
            end = budget.prompt_chunk_end(sequence, end, self.encoder_cache)
            self._pin_items(sequence, end, budget)
            if self.config.prefix_caching and self.waiting:
                size = self.config.block_size
                blocks = range(start // size, sequence.prompt_length // size)
                budget.pending_hashes.update(sequence.block_hash(block, size) for block in blocks)
        if start + max_tokens <= end < len(sequence.token_ids):
            # No tokens are left for later prefills. Their items would only delay this one, and
            # then wait in memory.
            budget.encoder_rows = 0
            budget.may_exceed_rows = False
        if end > start:
            budget.tokens -= min(end - start, max_tokens)
            budget.has_long_span |= end - start > max_tokens
            budget.scheduled[sequence] = end - start

    def _pin_items(self, sequence: Sequence, end: int, budget: StepBudget) -> None:
        """Pins the items of the tokens up to `end`, and charges the new ones to the budget."""
        for index, use in enumerate(sequence.prompt.item_uses):
            if use.start >= end or end == sequence.num_computed:
                break
            if use.end <= sequence.num_computed or index in sequence.pins:
                continue
            item = sequence.prompt.items[use.item]
            is_cached = item.key in self.encoder_cache
            if not is_cached:
                budget.encoder_rows -= item.rows
                budget.may_exceed_rows = False
            self._counters.update(mm_cache_queries=1, mm_cache_hits=int(is_cached))
            size = item.rows * self.config.bytes_per_row
            sequence.pins[index] = self.encoder_cache.pin(item.key, size)

    def _unpin_used_items(self, sequence: Sequence) -> None:
        for use, entry in list(sequence.pins.items()):
            entry.encoded = True
            if sequence.prompt.item_uses[use].end <= sequence.num_computed:
                self.encoder_cache.unpin(sequence.pins.pop(use))

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        switch = self.config.rope_switch
        return switch is not None and len(sequence.token_ids) > switch

    def _requeue(self, sequence: Sequence) -> None:
        """Frees a running sequence's blocks, and puts it first in line to be recomputed."""
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
