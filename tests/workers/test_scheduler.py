"""The batcher and scheduler over a model of the caches that holds labels instead of tensors."""

import random
import zlib

import numpy as np
import pytest

from foveate import SamplingParams
from foveate.processors.tiles import (
    SEPARATOR,
    ImagePlan,
    ProcessedPrompt,
    TileCollector,
    tile_grid,
)
from foveate.workers.batcher import Batcher
from foveate.workers.batching import Request
from foveate.workers.generation import Generation
from foveate.workers.scheduler import Scheduler, SchedulerConfig
from foveate.workers.step import Sampled

IMAGE, POISON, BAD_TILE = 9, 666, 99


class Texts:
    special_ids = frozenset()

    def of_one(self, token_id):
        return "x"


def next_token(context):
    return zlib.crc32(repr(context).encode()) % 5


class LabelExecutor:
    """A token depends on all that its blocks hold, so any mix-up in the books changes answers."""

    encoder_seconds = 0

    def __init__(self, config):
        self.config, self.slots, self.tiles = config, {}, {SEPARATOR: "separator"}
        self.steps, self.tables = [], {}

    def execute(self, step):
        self.steps.append(step)
        for slot in step.evict:
            self.tiles.pop(slot, None)
        for slot, pixels in step.encode.items():
            if pixels.item() == BAD_TILE:
                raise MemoryError
            self.tiles[slot] = pixels.item()
        size, results = self.config.block_size, []
        switch = self.config.rope_switch
        for chunk in step.chunks:
            labels = list(chunk.token_ids)
            for offset, slot, row in zip(*chunk.image_rows or (), strict=True):
                labels[offset] = (self.tiles[slot], int(row))
            places = [(chunk.blocks[n // size], n % size) for n in range(chunk.start + len(labels))]
            self.slots.update(zip(places[chunk.start :], labels, strict=True))
            self.tables.update(dict.fromkeys(places[chunk.start :], chunk.long_rope))
            if POISON in labels:
                raise RuntimeError("poisoned")
            if chunk.draw:
                is_long = switch is not None and len(places) > switch
                assert {self.tables[place] for place in places} == {is_long}
                results.append(Sampled(next_token([self.slots[place] for place in places])))
        return results


def make_prompt(text, tile_values=(), tail=(1,)):
    """Text, then tiles stitched side by side with a separator after each row, then text."""
    layout = np.empty((0, 2), np.int64)
    if tile_values:
        grid = tile_grid(0, 1, len(tile_values), 2)
        layout = np.concatenate([grid, [[[SEPARATOR, 0]]] * 2], axis=1).reshape(-1, 2)
    positions = len(text) + np.arange(len(layout))
    collector = TileCollector(positions)
    plan = ImagePlan(tile_rows=(4,) * len(tile_values), layout=layout)
    collector.add(plan, [np.full((1, 1, 1), value) for value in tile_values])
    prompt = ProcessedPrompt(
        text=None,
        token_ids=[*text, *[IMAGE] * len(layout), *tail],
        tiles=collector.tiles,
        image_positions=positions,
        layout=collector.layout,
        tile_uses=collector.uses,
    )
    names = [*tile_values, "separator"]
    return prompt, [*text, *[(names[tile], row) for tile, row in layout.tolist()], *tail]


def make_batcher(**changes):
    defaults = {"blocks": 100, "block_size": 4, "max_seqs": 8, "max_tokens": 64, "max_tiles": 8}
    caches = {"prefix_caching": True, "tile_cache_bytes": 1000, "bytes_per_row": 1}
    config = SchedulerConfig(**defaults | caches | changes)
    return Batcher(Scheduler(config), LabelExecutor(config), Texts(), frozenset(), 1000)


def submit(batcher, prompt, tokens=3, n=1):
    generation = Generation("", n)
    batcher.add(Request(generation, prompt, SamplingParams(n=n, max_tokens=tokens), 0))
    return generation


def finish(batcher):
    for _ in range(5000):
        if not batcher.busy:
            return batcher.executor.steps
        batcher.step()
    pytest.fail("the scheduler makes no progress")


def run_randomly(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 3, 4, 16])
    batcher = make_batcher(
        block_size=size,
        blocks=-(-50 // size) + rng.choice([0, 0, 2, 40]),  # the longest sequence has 50 tokens
        max_seqs=rng.choice([1, 3, 16, 16]),
        max_tokens=rng.choice([1, 2, 7, 64, 64]),
        max_tiles=rng.choice([1, 2, 8]),
        prefix_caching=rng.random() < 0.7,
        tile_cache_bytes=rng.choice([0, 8, 1000]),
        rope_switch=rng.choice([None, 16, 23]),
    )
    scheduler, requests, aborted = batcher.scheduler, {}, set()
    for _ in range(30):
        tiles = rng.choices([1, 2, 3, BAD_TILE], [9, 9, 9, 1], k=rng.randint(0, 3))
        tail = rng.choices([1, 2, POISON], [30, 30, 1], k=rng.randint(1, 8))
        prompt, labels = make_prompt([1] * rng.choice([0, 5, 14]), tiles, tail)
        tokens = rng.randint(1, 14)
        generation = submit(batcher, prompt, tokens, rng.choice([1, 1, 3]))
        requests[generation] = (labels, tokens, BAD_TILE in tiles or POISON in tail)
        for _ in range(rng.choice([0, 0, 1, 6])):
            batcher.step()
            assert len(scheduler.running) <= scheduler.config.max_seqs
        if rng.random() < 0.15 and not (victim := rng.choice(list(requests))).output.finished:
            victim.end("abort")
            batcher.drop(victim)
            aborted.add(victim)
    finish(batcher)
    return batcher, requests, aborted


@pytest.mark.parametrize("seed", range(300))
def test_every_request_ends_rightly_and_every_block_comes_back(seed):
    batcher, requests, aborted = run_randomly(seed)
    for generation, (labels, tokens, faulty) in requests.items():
        assert generation.output.finished
        expected = []
        for _ in range(tokens):
            expected.append(next_token(labels + expected))
        for answer in generation.output.outputs:
            if generation in aborted:
                assert answer.token_ids == expected[: len(answer.token_ids)]
            elif faulty:
                assert answer.finish_reason == "error"
            else:
                assert (answer.finish_reason, answer.token_ids) == ("length", expected)
        assert (generation.output.error is not None) == (faulty and generation not in aborted)

    scheduler, executor = batcher.scheduler, batcher.executor
    assert not scheduler.running and not scheduler.waiting
    blocks = [scheduler.pool.allocate() for _ in range(scheduler.pool.size)]
    assert sorted(blocks) == list(range(scheduler.pool.size))
    assert scheduler.tiles.pinned == 0
    kept = executor.tiles.keys() - scheduler.tiles.evict() - {SEPARATOR}
    assert 4 * len(kept) == scheduler.tiles.used <= scheduler.tiles.capacity
    for step in executor.steps:
        assert sum(len(chunk.token_ids) for chunk in step.chunks) <= scheduler.config.max_tokens


def test_those_runs_do_preempt():
    assert sum(run_randomly(seed)[0].scheduler.preemptions > 0 for seed in range(40)) >= 10


def test_a_long_prefill_shares_each_step_with_running_answers():
    batcher = make_batcher(max_tokens=10)
    submit(batcher, make_prompt([1])[0], tokens=20)
    batcher.step()
    submit(batcher, make_prompt([2] * 35)[0], tokens=1)
    counts = [[len(chunk.token_ids) for chunk in step.chunks] for step in finish(batcher)]
    assert counts[:6] == [[2], [1, 9], [1, 9], [1, 9], [1, 9], [1]]


def test_tiles_are_budgeted_and_encoded_once():
    batcher = make_batcher(max_tiles=2)
    submit(batcher, make_prompt([1], [1, 2, 3, 4, 5])[0])
    submit(batcher, make_prompt([2], [5, 1, 6])[0])
    assert [len(step.encode) for step in finish(batcher) if step.encode] == [2, 2, 2]


def test_a_cached_prefix_spares_the_encoder_but_only_for_the_same_pixels():
    batcher = make_batcher(tile_cache_bytes=0)
    results = []
    for tiles in ([1, 2], [1, 2], [1, 3]):
        generation = submit(batcher, make_prompt([1, 1], tiles, [2] * 3)[0])
        encoded = sum(len(step.encode) for step in finish(batcher))
        results.append((generation.output.num_cached_tokens, encoded))
    assert results == [(0, 2), (12, 2), (4, 4)]


def test_a_shared_prompt_is_computed_once():
    batcher = make_batcher()
    submit(batcher, make_prompt([3] * 40)[0], tokens=1, n=4)
    assert sum(len(chunk.token_ids) for step in finish(batcher) for chunk in step.chunks) == 41 + 3


def test_freed_blocks_are_reused_before_new_memory_is_touched():
    batcher = make_batcher(prefix_caching=False)
    for _ in range(5):
        submit(batcher, make_prompt([3] * 9)[0])
        finish(batcher)
    assert {block for block, _ in batcher.executor.slots} == {0, 1, 2}
