"""Decides what each step computes: first come, first served, with prefill mixed into decode."""

from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from foveate.workers.scheduler.block_pool import BlockPool
from foveate.workers.scheduler.encoder_cache import EncoderCache
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.scheduler.step_limits import Limit

Grants = list[tuple[Sequence, int]]  # each with a number of tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    blocks: int
    block_size: int
    max_seqs: int
    max_tokens: int  # in a step
    max_tiles: int  # encoded in a step
    prefix_caching: bool
    tile_cache_bytes: int
    bytes_per_row: int
    rope_switch: int | None = None  # longer sequences use the long rope table


@dataclass(slots=True)
class _Budget:
    tokens: int
    tiles: int
    granted: Grants = field(default_factory=list)
    coming: set[bytes] = field(default_factory=set)  # prefixes that running prefills will publish


class Scheduler:
    """Every sequence must fit the pool alone. Then the oldest can always advance."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.blocks)
        self.tiles = EncoderCache(config.tile_cache_bytes)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.token_limit, self.tile_limit = Limit(config.max_tokens), Limit(config.max_tiles)
        self.preemptions = 0
        self.lookups: Counter[str] = Counter()  # in the two caches, by the metric's name

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence in any state: finished, aborted or failed."""
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.pool.release(sequence.blocks)
        for entry in sequence.pins.values():
            self.tiles.unpin(entry)
        sequence.blocks, sequence.pins, sequence.computed = array("i"), {}, 0

    def start_over(self) -> None:
        """The executor lost its caches: every sequence waits to be recomputed, in its order."""
        for sequence in reversed(list(self.running)):
            self._requeue(sequence)
        self.pool = BlockPool(self.config.blocks)
        self.tiles = EncoderCache(self.config.tile_cache_bytes)

    def schedule(self) -> Grants:
        """Follow it with `commit`, `remove` or `take_back`."""
        config, size = self.config, self.config.block_size
        budget = _Budget(self.token_limit.value, self.tile_limit.value)
        if config.rope_switch is not None:
            for sequence in list(filter(self._outgrew_rope, reversed(self.running))):
                self._requeue(sequence)  # to be recomputed, as Phi-3.5 does
        for index, sequence in enumerate(list(self.running)):
            if sequence.computed % size and budget.tokens and sequence.is_decoding():
                budget.tokens -= 1  # the usual case: one token, in a block that it has
                budget.granted.append((sequence, 1))
                continue
            if sequence not in self.running or not self._grow(sequence):
                break  # it was preempted, and so was every later one
            # A token is set aside for each later sequence, so that no prefill stalls an answer.
            spare = budget.tokens - (len(self.running) - index - 1)
            self._grant(sequence, max(spare, min(budget.tokens, 1)), budget)
        most = min(config.max_seqs, self.token_limit.value)
        while self.waiting and budget.tokens and len(self.running) < most:
            if not self._admit(next(iter(self.waiting)), budget):
                break
        return budget.granted

    def commit(self, granted: Grants) -> None:
        """Records that the executor computed what was granted. Only now do others see it."""
        size, publishes = self.config.block_size, self.config.prefix_caching
        for sequence, count in granted:
            if sequence not in self.running:
                continue
            sequence.computed = end = sequence.computed + count
            if end % size < count and publishes:
                for block in range((end - count) // size, end // size):
                    self.pool.publish(sequence.blocks[block], sequence.prefix(block, size))
            if sequence.pins:
                self._unpin_used(sequence)

    def _unpin_used(self, sequence: Sequence) -> None:
        for use, entry in list(sequence.pins.items()):
            entry.encoded = True
            if sequence.prompt.tile_uses[use].end <= sequence.computed:
                self.tiles.unpin(sequence.pins.pop(use))

    def distrust(self, sequence: Sequence) -> None:
        """For one that has failed. A NaN also spoils the earlier tokens of its chunk, so nothing
        that this sequence computed may serve another."""
        own = set(sequence.blocks[(sequence.cached or 0) // self.config.block_size :])
        sharers = [s for s in self.running if s is not sequence and not own.isdisjoint(s.blocks)]
        for block in own:
            self.pool.withdraw(block)
        for sharer in reversed(sharers):
            self._requeue(sharer)

    def take_back(self) -> None:
        """Undoes the grants that were not committed, and gives up the tiles that nothing needs."""
        for sequence in self.running:
            for use, entry in list(sequence.pins.items()):
                if not entry.encoded:
                    self.tiles.unpin(sequence.pins.pop(use))
        self.tiles.drop_idle()

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        switch = self.config.rope_switch
        return switch is not None and sequence.length > switch

    def _outgrew_rope(self, sequence: Sequence) -> bool:
        return not sequence.long_rope and self._needs_long_rope(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        """Finds blocks for all its tokens, at the cost of the newest sequences, itself included."""
        while len(sequence.blocks) * self.config.block_size < sequence.length:
            if self.pool.free:
                sequence.blocks.append(self.pool.allocate())
                continue
            newest = next(reversed(self.running))
            self.preemptions += 1
            self._requeue(newest)
            if newest is sequence:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def _admit(self, sequence: Sequence, budget: _Budget) -> bool:
        size, prompt = self.config.block_size, sequence.prompt
        sequence.choose_rope(self._needs_long_rope(sequence))
        hits = array("i")
        # The last token is always computed, for its logits.
        for index in range((sequence.length - 1) // size * self.config.prefix_caching):
            prefix = sequence.prefix(index, size)
            if (block := self.pool.find(prefix)) is not None:
                hits.append(block)
            elif prefix in budget.coming:
                return False  # waiting for it is cheaper than computing it twice
            else:
                break
        start = len(hits) * size
        needed = -(-sequence.length // size) - sum(map(self.pool.is_held, hits))
        needs_encoder = any(
            use.end > start and prompt.tiles[use.tile].key not in self.tiles
            for use in prompt.tile_uses
        )
        if needed > self.pool.free or (needs_encoder and not budget.tiles):
            return False

        del self.waiting[sequence]
        self.running[sequence] = None
        for block in hits:
            self.pool.share(block)
        sequence.blocks, sequence.computed = hits, start
        if sequence.cached is None:
            sequence.cached = start
            if self.config.prefix_caching:
                self.lookups["prefix_cache_queries"] += len(sequence.token_ids)
                self.lookups["prefix_cache_hits"] += start
        self._grow(sequence)
        self._grant(sequence, budget.tokens, budget)
        return True

    def _grant(self, sequence: Sequence, most: int, budget: _Budget) -> None:
        config, start = self.config, sequence.computed
        end = start + min(sequence.pending, most)
        if start < sequence.prompt_length:
            end = self._pin_tiles(sequence, end, budget)
            if config.prefix_caching and self.waiting:
                size = config.block_size
                blocks = range(start // size, len(sequence.token_ids) // size)
                budget.coming.update(sequence.prefix(block, size) for block in blocks)
        if end > start:
            budget.tokens -= end - start
            budget.granted.append((sequence, end - start))

    def _pin_tiles(self, sequence: Sequence, end: int, budget: _Budget) -> int:
        """Pins what the tokens up to `end` need. Returns how far the tile budget lets them go."""
        had_budget = budget.tiles > 0
        for index, use in enumerate(sequence.prompt.tile_uses):
            if use.start >= end:
                break
            if use.end <= sequence.computed or index in sequence.pins:
                continue
            tile = sequence.prompt.tiles[use.tile]
            if tile.key not in self.tiles:
                # A cached prefix can end amid a row of stitched tiles. These have to come
                # together, which is the one way for a step to go over its budget.
                if not budget.tiles and (use.start > sequence.computed or not had_budget):
                    return max(use.start, sequence.computed)
                budget.tiles = max(budget.tiles - 1, 0)
            self.lookups["mm_cache_queries"] += 1
            self.lookups["mm_cache_hits"] += tile.key in self.tiles
            sequence.pins[index] = self.tiles.pin(tile.key, tile.rows * self.config.bytes_per_row)
        return end
