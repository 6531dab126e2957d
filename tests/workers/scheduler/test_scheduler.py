"""The step loop and the scheduler, on an executor whose caches hold labels instead of tensors."""

import random
import zlib
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from foveate import SamplingParams
from foveate.models.kernels.delta_slots import NO_SLOT
from foveate.processors.layout import (
    SEPARATOR,
    ImagePlan,
    ItemCollector,
    ProcessedPrompt,
    Span,
    tile_grid,
    tiles_in_order,
)
from foveate.workers.config.speculative import SpeculativeConfig
from foveate.workers.drafts.drafter import Drafter
from foveate.workers.drafts.policy import DraftPolicy
from foveate.workers.engine.core import EngineCore
from foveate.workers.engine.input_processor import EngineCoreRequest
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import OutOfMemory, RanksLost, Step, StepOutput
from foveate.workers.sampling.metadata import NO_TOKEN, SamplerOutput
from foveate.workers.scheduler.scheduler import Scheduler, SchedulerConfig

IMAGE = 9
POISON = 666
NAN = 777
BAD_TILE = 99
LONGEST_SPAN = 6
FREE_DRAFTS = DraftPolicy(max_rows=32, free_rows=32)
BOTH = pytest.mark.parametrize("is_async", [False, True])


class Decoder:
    skipped_ids = frozenset()

    def decode_token(self, token_id):
        return "x"


def next_token(context, window=None):
    return zlib.crc32(repr(context[-(window or 0) :]).encode()) % 5


def cached(labels, positions, key_ends):
    """Each token's KV slot: its label, its position, and the later labels that it saw."""
    return [
        (label, position, *labels[index + 1 : end])
        for index, (label, position, end) in enumerate(
            zip(labels, positions, key_ends, strict=True)
        )
    ]


class LabelExecutor:
    """A token depends on all that its blocks hold, so any allocation error changes answers."""

    def __init__(self, config, is_async):
        self.is_async = is_async
        self.config = config
        self.slots = {}
        self.tiles = {SEPARATOR: "separator"}
        self.steps = []
        self.tables = {}
        self.block_tables = {}
        self.states = {}
        self.most_tokens = self.most_tiles = 1000  # that its memory holds
        self.launched = deque()
        self.chosen = []
        self.overlapped = 0

    def launch(self, step):
        assert self.is_async or not self.launched
        results = self._compute(step)
        self.overlapped += bool(self.launched)
        self.launched.append(StepOutput(SamplerOutput(results)))
        self.chosen = results

    def collect(self):
        return self.launched.popleft()

    def _compute(self, step):
        self.steps.append(step)
        for update in step.block_updates:
            table = self.block_tables.setdefault((update.seq_index, update.group), [])
            table[update.first :] = update.blocks
        for slot in step.evict:
            self.tiles.pop(slot, None)
        if len(step.encode) > self.most_tiles:
            raise OutOfMemory("no room for the tiles", in_tower=True)
        for slot, pixels in step.encode.items():
            if pixels.item() == BAD_TILE:
                raise MemoryError
            self.tiles[slot] = pixels.item()
        if sum(len(chunk.token_ids) for chunk in step.chunks) > self.most_tokens:
            raise OutOfMemory("no room for the tokens")
        results = []
        self._check_state_slots(step)
        for index, chunk in enumerate(step.chunks):
            labels = [self.chosen[-1 - n] if n < 0 else n for n in chunk.token_ids]
            for offset, slot, row in zip(*chunk.image_rows or (), strict=True):
                labels[offset] = (self.tiles[slot], int(row))
            indices = range(chunk.start, chunk.start + len(labels))
            positions = [[index + chunk.position_offset] * 3 for index in indices]
            if chunk.positions is not None:
                positions = chunk.positions.tolist()
            key_ends = np.add(indices, 1) if chunk.key_ends is None else chunk.key_ends
            assert key_ends.max() <= indices.stop
            entries = cached(labels, positions, key_ends - chunk.start)
            groups = range(len(self.config.windows))
            places = [self._cache(chunk, group, entries) for group in groups]
            states = self._recur(chunk, entries)
            if POISON in labels:
                raise RuntimeError("poisoned")
            for end in range(indices.stop - step.sampled_chunks.count(index), indices.stop):
                contexts = [self._context(group, places[group][: end + 1]) for group in groups]
                context = max(contexts, key=len)
                assert all(own == context[-len(own) :] for own in contexts)
                assert states is None or states[end - chunk.start] == context
                has_nan = any(entry[0] == NAN for entry in context)
                results.append(NO_TOKEN if has_nan else next_token(context))
        return results

    def _cache(self, chunk, group, entries):
        """Writes the chunk's entries. Returns the KV slots of all the sequence's tokens."""
        size = self.config.block_size
        table = self.block_tables[chunk.seq_index, group]
        places = [(table[n // size], n % size) for n in range(chunk.start + len(entries))]
        window = self.config.windows[group]
        visible = places[max(0, chunk.start - window + 1) :] if window else places
        assert len(set(visible)) == len(visible)
        self.slots.update(zip(places[chunk.start :], entries, strict=True))
        self.tables.update(dict.fromkeys(places[chunk.start :], (group, chunk.long_rope)))
        return places

    def _context(self, group, places):
        switch = self.config.rope_switch
        is_long = switch is not None and len(places) > switch
        seen = places[-(self.config.windows[group] or 0) :]
        assert {self.tables[place] for place in seen} == {(group, is_long)}
        return [self.slots[place] for place in seen]

    def _recur(self, chunk, entries):
        """The state after each token, which is every entry so far."""
        if not self.config.state_slots:
            return None
        before = [] if chunk.states.read == NO_SLOT else self.states[chunk.states.read]
        states = [before + entries[: n + 1] for n in range(len(entries))]
        self.states.update((slot, states[n]) for n, slot in chunk.states.writes.items())
        return states

    def _check_state_slots(self, step):
        """A device runs the chunks at once, so none may write a slot that another uses."""
        used = [chunk.states for chunk in step.chunks if chunk.states]
        written = [slot for states in used for slot in states.writes.values()]
        assert len(set(written) - {states.read for states in used}) == len(written)
        assert set(written) <= set(range(self.config.state_slots))


def make_prompt(text, tile_values=(), tail=(1,), whole=False, bidirectional=False):
    """Text, then images, then text. Returns the prompt and what its KV slots should hold.

    By default the images are tiles, stitched side by side with a separator after each row. A
    `whole` image of value v is one item of 2 x v rows, with its own position axes.
    """
    plans = []
    if whole:
        for value in tile_values:
            rows = 2 * (value % 4)
            plan = ImagePlan(
                item_rows=(rows,),
                layout=tiles_in_order(1, rows),
                positions=np.array([[0, row % 2, row // 2] for row in range(rows)]),
                spans=(Span(0, rows),) if bidirectional else (),
            )
            plans.append((plan, [value]))
    elif tile_values:
        grid = tile_grid(0, 1, len(tile_values), 2)
        layout = np.concatenate([grid, [[[SEPARATOR, 0]]] * 2], axis=1).reshape(-1, 2)
        plans.append((ImagePlan(item_rows=(4,) * len(tile_values), layout=layout), tile_values))
    image_indices = len(text) + np.arange(sum(len(plan.layout) for plan, _ in plans))
    token_ids = [*text, *[IMAGE] * len(image_indices), *tail]
    collector = ItemCollector(len(token_ids), image_indices)

    labels = list(text)
    positions = [[n] * 3 for n in range(len(text))]
    key_ends = [n + 1 for n in range(len(token_ids))]
    for plan, values in plans:
        collector.add(plan, [np.full((1, 1) if whole else (1, 1, 1), value) for value in values])
        count = len(plan.layout)
        if plan.spans:
            key_ends[len(labels) : len(labels) + count] = [len(labels) + count] * count
        labels += [([*values, "separator"][item], row) for item, row in plan.layout.tolist()]
        relative = plan.positions if whole else np.array([[n] * 3 for n in range(count)])
        positions += (np.max(positions, initial=-1).astype(int) + 1 + relative).tolist()
    first = int(np.max(positions, initial=-1)) + 1
    positions += [[first + n] * 3 for n in range(len(tail))]
    prompt = ProcessedPrompt(
        text=None,
        token_ids=token_ids,
        items=collector.items,
        image_indices=image_indices,
        layout=collector.layout,
        item_uses=collector.uses,
        positions=collector.positions,
        spans=collector.spans,
    )
    return prompt, cached([*labels, *tail], positions, key_ends)


def make_core(is_async=False, max_tiles=8, **changes):
    defaults = {"blocks": 100, "block_size": 4, "max_seqs": 8, "max_tokens": 64}
    caches = {"prefix_caching": True, "tile_cache_bytes": 1000, "bytes_per_row": 1}
    config = SchedulerConfig(max_encoder_rows=4 * max_tiles, **defaults | caches | changes)
    return EngineCore(
        Scheduler(config), LabelExecutor(config, is_async), Decoder(), frozenset(), 1000, is_async
    )


def submit(core, prompt, tokens=3, n=1, prediction=(), **fields):
    handle = RequestHandle("", n)
    params = SamplingParams(n=n, max_tokens=tokens, **fields)
    drafter = Drafter(SpeculativeConfig(), prompt.token_ids, prediction, ()) if prediction else None
    core.add_request(EngineCoreRequest(handle, prompt, params, 0, drafter=drafter))
    return handle


def finish(core):
    for _ in range(5000):
        if not core.has_work:
            return core.executor.steps
        core.step()
    pytest.fail("the scheduler makes no progress")


def expected_answer(entries, tokens, stop=None, window=None):
    answer = []
    while len(answer) < tokens and stop not in answer:
        answer.append(next_token(entries, window))
        entries = [*entries, (answer[-1], [entries[-1][1][0] + 1] * 3)]
    return answer


def run_randomly(seed, is_async=False, drafts=False, hybrid=False):
    rng = random.Random(seed)
    size = rng.choice([1, 3, 4, 16])
    window = rng.choice([None, None, 9, 13])  # longer than a prompt's tail, which may hold a NaN
    max_tokens = rng.choice([1, 2, 7, 64, 64])
    held = 54  # the tokens of the longest sequence
    if window:
        held = min(
            held, window + max(max_tokens, LONGEST_SPAN) + 3 * size
        )  # as the memory plan has
    windows = (window,)
    state_slots = 0
    if hybrid:  # full attention, beside windowed layers or recurrent ones
        windows = (None, window, window) if window else (None,)
        state_slots = 0 if window else rng.choice([3, 5, 8, 40])
        held = -(-sum(-(-(held if own else 54) // size) for own in windows) // len(windows)) * size
        window = None
    core = make_core(
        is_async,
        windows=windows,
        state_slots=state_slots,
        block_size=size,
        blocks=-(-held // size) + rng.choice([0, 0, 2, 40]),
        max_seqs=rng.choice([1, 3, 16, 16]),
        max_tokens=max_tokens,
        max_tiles=rng.choice([1, 2, 8]),
        prefix_caching=rng.random() < 0.7,
        tile_cache_bytes=rng.choice([0, 8, 1000]),
        rope_switch=rng.choice([None, 16, 23]),
        draft_policy=FREE_DRAFTS,
    )
    scheduler = core.scheduler
    requests = {}
    aborted = set()
    if rng.random() < 0.3:
        # Three tiles side by side can come together, whatever the limit.
        core.executor.most_tokens = rng.choice([1, 5, 20])
        core.executor.most_tiles = 3
    for _ in range(30):
        tiles = rng.choices([1, 2, 3, BAD_TILE], [9, 9, 9, 1], k=rng.randint(0, 3))
        tail = rng.choices([1, 2, POISON, NAN], [40, 40, 1, 1], k=rng.randint(1, 8))
        whole = rng.random() < 0.5
        bidirectional = rng.random() < 0.5 and core.executor.most_tokens > LONGEST_SPAN
        text = [1] * rng.choice([0, 5, 14])
        prompt, labels = make_prompt(text, tiles, tail, whole, bidirectional)
        tokens = rng.randint(1, 14)
        stop = rng.choice([4, 5])  # 5 never comes
        prediction = []
        if drafts and rng.random() < 0.8:  # it has mistakes, and runs past the answer's end
            right = expected_answer(labels, tokens + 5, window=window)
            prediction = [token if rng.random() < 0.85 else rng.randrange(5) for token in right]
        n = rng.choice([1, 1, 3])
        handle = submit(core, prompt, tokens, n, prediction, stop_token_ids=[stop])
        faulty = BAD_TILE in tiles or POISON in tail or NAN in tail
        requests[handle] = (expected_answer(labels, tokens, stop, window), stop, faulty)
        for _ in range(rng.choice([0, 0, 1, 6])):
            core.step()
            assert len(scheduler.running) <= scheduler.config.max_seqs
        if rng.random() < 0.15 and not (victim := rng.choice(list(requests))).output.finished:
            victim.abort()
            core.remove_request(victim)
            aborted.add(victim)
    finish(core)
    return core, requests, aborted


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (540 <= n < 680)) for n in range(700)]
)
def test_every_request_ends_rightly_and_every_block_comes_back(seed):
    core, requests, aborted = run_randomly(
        seed, is_async=bool(seed % 2), drafts=300 <= seed < 620, hybrid=seed >= 500
    )
    for handle, (expected, stop, faulty) in requests.items():
        assert handle.output.finished
        reason = "stop" if stop in expected else "length"
        for answer in handle.output.outputs:
            if handle in aborted:
                assert answer.token_ids == expected[: len(answer.token_ids)]
            elif faulty:
                assert answer.finish_reason == "error"
            else:
                assert (answer.finish_reason, answer.token_ids) == (reason, expected)
        assert (handle.output.error is not None) == (faulty and handle not in aborted)

    scheduler = core.scheduler
    executor = core.executor
    assert not scheduler.running and not scheduler.waiting and not executor.launched
    for manager in filter(None, (scheduler.kv_cache, scheduler.kv_cache.states)):
        blocks = [manager.pool.allocate() for _ in range(manager.pool.size)]
        assert sorted(blocks) == list(range(manager.pool.size))
    assert not any(entry.pins for entry in scheduler.encoder_cache._entries.values())
    kept = executor.tiles.keys() - scheduler.encoder_cache.evict() - {SEPARATOR}
    rows = {slot: count for step in executor.steps for slot, count in step.item_rows.items()}
    used = sum(rows[slot] for slot in kept)
    assert used == scheduler.encoder_cache.used <= scheduler.encoder_cache.capacity
    for step in executor.steps:
        has_span = any(chunk.key_ends is not None for chunk in step.chunks)
        most = scheduler.config.max_tokens + has_span * (LONGEST_SPAN - 1)
        assert sum(len(chunk.token_ids) for chunk in step.chunks) <= most


@BOTH
def test_those_runs_do_preempt(is_async):
    schedulers = [run_randomly(seed, is_async)[0].scheduler for seed in range(30)]
    assert sum("num_preemptions" in scheduler.stats() for scheduler in schedulers) >= 5


@BOTH
def test_those_runs_do_accept_and_reject_drafts_beside_preemptions(is_async):
    cores = [run_randomly(seed, is_async, drafts=True)[0] for seed in range(300, 330)]
    counts = [core.recorder.stats.values | core.scheduler.stats() for core in cores]
    counts = [own for own in counts if own["num_preemptions"]]
    accepted = sum(own["spec_decode_num_accepted_tokens"] for own in counts)
    assert 20 < accepted < sum(own["spec_decode_num_draft_tokens"] for own in counts)


@BOTH
def test_a_right_prediction_saves_steps_and_its_blocks_join_the_prefix_cache(is_async):
    core = make_core(is_async, draft_policy=FREE_DRAFTS)
    prompt, labels = make_prompt([1, 2, 3])
    answer = expected_answer(labels, 100)
    handle = submit(core, prompt, 100, prediction=answer)
    assert len(finish(core)) < 15
    assert handle.output.outputs[0].token_ids == answer
    longer, labels = make_prompt(prompt.token_ids + answer)
    handle = submit(core, longer)
    finish(core)
    assert handle.output.num_cached_tokens == 100
    assert handle.output.outputs[0].token_ids == expected_answer(labels, 3)


def test_a_useless_prediction_leaves_the_steps_overlapped():
    core = make_core(is_async=True, draft_policy=FREE_DRAFTS)
    submit(core, make_prompt([1, 2])[0], tokens=50, prediction=list(range(10, 60)))
    assert (len(finish(core)), core.executor.overlapped) == (50, 49)


def test_a_full_batch_takes_no_drafts():
    core = make_core(draft_policy=replace(FREE_DRAFTS, max_rows=4))
    prompt, labels = make_prompt([1])
    submit(core, prompt, tokens=20, n=4, prediction=expected_answer(labels, 20))
    assert not any(chunk.num_drafts for step in finish(core) for chunk in step.chunks)


@BOTH
def test_a_draft_that_fails_its_step_does_not_fail_its_request(is_async):
    core = make_core(is_async, draft_policy=FREE_DRAFTS)
    prompt, labels = make_prompt([1, 2, 3])
    answer = expected_answer(labels, 40)
    handle = submit(core, prompt, 40, prediction=[*answer[:20], POISON, *answer[20:]])
    assert any(POISON in step.chunks[0].token_ids for step in finish(core))
    assert handle.output.outputs[0].token_ids == answer


def test_a_long_prefill_shares_each_step_with_running_answers():
    core = make_core(max_tokens=10)
    submit(core, make_prompt([1])[0], tokens=20)
    core.step()
    submit(core, make_prompt([2] * 35)[0], tokens=1)
    counts = [[len(chunk.token_ids) for chunk in step.chunks] for step in finish(core)]
    assert counts[:6] == [[2], [1, 9], [1, 9], [1, 9], [1, 9], [1]]


def test_tiles_are_budgeted_and_encoded_once():
    core = make_core(max_tiles=2)
    submit(core, make_prompt([1], [1, 2, 3, 4, 5])[0])
    submit(core, make_prompt([2], [5, 1, 6])[0])
    assert [len(step.encode) for step in finish(core) if step.encode] == [2, 2, 2]


def test_an_item_over_the_budget_is_encoded_alone_and_prefilled_in_chunks():
    core = make_core(max_tiles=1, max_tokens=4)  # 4 rows
    prompt, labels = make_prompt([1], [3, 1, 5], whole=True)  # of 6, 2 and 2 rows
    handle = submit(core, prompt)
    steps = finish(core)
    assert [list(step.item_rows.values()) for step in steps if step.encode] == [[6], [2], [2]]
    assert [len(step.chunks[0].token_ids) for step in steps[:3]] == [4, 4, 4]
    assert handle.output.outputs[0].token_ids == expected_answer(labels, 3)


@BOTH
def test_an_item_is_not_encoded_while_an_earlier_prefill_takes_the_tokens(is_async):
    """It would delay that prefill's first token, and its rows would wait in unplanned memory."""
    core = make_core(is_async, max_tiles=1, max_tokens=16, blocks=200, tile_cache_bytes=0)
    submit(core, make_prompt([1], [1], whole=True)[0])  # leaves encoder rows, so all are admitted
    for value in range(2, 8):
        text, _ = make_prompt([value], tail=[IMAGE] * 60 + [1])
        indices = np.arange(1, 61)
        image = ItemCollector(len(text.token_ids), indices)
        image.add(ImagePlan(item_rows=(60,), layout=tiles_in_order(1, 60)), [np.full(1, value)])
        fields = {"items": image.items, "layout": image.layout, "item_uses": image.uses}
        submit(core, replace(text, image_indices=indices, **fields), tokens=1)
    held = []
    while core.has_work:
        core.step()
        held.append(len(core.executor.tiles) - 1)
    assert max(held) == 2  # one that ends, and one that starts


def test_a_bidirectional_span_is_never_cut():
    core = make_core(max_tokens=4)
    submit(core, make_prompt([1], [3, 1], whole=True, bidirectional=True)[0], tokens=1)
    assert [len(step.chunks[0].token_ids) for step in finish(core)] == [1, 6, 3]


def test_a_block_is_not_shared_across_positions_or_spans():
    core = make_core()
    causal, _ = make_prompt([1], [3], [2] * 4, whole=True)
    bidirectional, _ = make_prompt([1], [3], [2] * 4, whole=True, bidirectional=True)
    one_axis = replace(causal, positions=None)
    hits = []
    for prompt in (causal, bidirectional, one_axis, causal):
        handle = submit(core, prompt)
        finish(core)
        hits.append(handle.output.num_cached_tokens)
    assert hits == [0, 0, 0, 8]


def test_a_sequence_with_a_window_outgrows_the_cache_and_still_gets_prefix_hits():
    core = make_core(windows=(8,), max_tokens=8, blocks=7)  # 28 tokens
    prompt, labels = make_prompt(list(range(10, 210)))
    for expected_hits in (0, 200):
        handle = submit(core, prompt)
        finish(core)
        assert handle.output.outputs[0].token_ids == expected_answer(labels, 3, window=8)
        assert handle.output.num_cached_tokens == expected_hits


def hits_of(core, prompts, tokens=3):
    """Runs each prompt alone, checks its answer, and returns its prefix cache hits."""
    hits = []
    for prompt, labels in prompts:
        handle = submit(core, prompt, tokens)
        finish(core)
        assert handle.output.outputs[0].token_ids == expected_answer(labels, tokens)
        hits.append(handle.output.num_cached_tokens)
    return hits


def test_windowed_groups_keep_only_their_window_beside_full_attention():
    # 51 blocks for the full group and 7 for each other one. Whole tables would take 204.
    core = make_core(windows=(None, 8, 8, 8), max_tokens=8, blocks=18)
    text = list(range(10, 210))
    prompts = [make_prompt(text), make_prompt(text), make_prompt(text[:100])]
    assert hits_of(core, prompts) == [0, 200, 0]  # the window at 100 has been evicted


def test_recurrent_states_are_kept_where_prompts_branch():
    core = make_core(state_slots=40)
    system = [3] * 14
    first = make_prompt(system, [1, 2], [4] * 20)
    question = make_prompt(system, [1, 2], [5] * 20)  # its image ends after 24 tokens
    others = [make_prompt(system, [value], [4] * 20) for value in (3, 4)]
    assert hits_of(core, [first, first, question, *others]) == [0, 40, 24, 0, 12]


def test_a_next_turn_starts_from_the_answers_last_state():
    core = make_core(state_slots=5)  # too few for a snapshot of each block
    prompt, labels = make_prompt([3] * 9)
    turn = make_prompt(prompt.token_ids + expected_answer(labels, 40))
    assert hits_of(core, [(prompt, labels), (prompt, labels), turn], tokens=40) == [0, 8, 48]


def test_a_shared_prompt_is_computed_once_with_recurrent_states():
    core = make_core(state_slots=9)
    submit(core, make_prompt([3] * 40)[0], tokens=1, n=4)
    assert sum(len(chunk.token_ids) for step in finish(core) for chunk in step.chunks) == 41 + 3


@BOTH
def test_hybrid_runs_do_preempt_hit_and_accept_drafts(is_async):
    cores = [run_randomly(seed, is_async, True, True)[0] for seed in range(500, 530)]
    for is_recurrent in (False, True):
        own = [core for core in cores if bool(core.scheduler.config.state_slots) == is_recurrent]
        counts = [core.recorder.stats.values | core.scheduler.stats() for core in own]
        for name in ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens"):
            assert sum(values[name] for values in counts) > 0, name


@BOTH
def test_nan_in_a_snapshot_harms_no_later_request(is_async):
    core = make_core(is_async, state_slots=20)
    executor = core.executor
    compute = executor._compute

    def spread(step):
        results = compute(step)
        for chunk in step.chunks:
            if NAN in chunk.token_ids:
                executor.states.update(dict.fromkeys(chunk.states.writes.values(), (NAN,)))
        return results

    executor._compute = spread
    bad = submit(core, make_prompt([3] * 20, tail=[NAN])[0])
    finish(core)
    assert "FloatingPointError" in bad.output.error
    assert hits_of(core, [make_prompt([3] * 20)] * 2) == [0, 20]


def test_ranks_share_the_encoder_rows_evenly():
    rows = {0: 4, 1: 100, 2: 60, 3: 50}
    step = Step([], encode=dict.fromkeys(rows), item_rows=rows)
    assert [set(step.for_rank(rank, 2).encode) for rank in range(2)] == [{0, 1}, {2, 3}]


def test_a_cached_prefix_spares_the_encoder_but_only_for_the_same_pixels():
    core = make_core(tile_cache_bytes=0)
    results = []
    for tiles in ([1, 2], [1, 2], [1, 3]):
        handle = submit(core, make_prompt([1, 1], tiles, [2] * 3)[0])
        encoded = sum(len(step.encode) for step in finish(core))
        results.append((handle.output.num_cached_tokens, encoded))
    assert results == [(0, 2), (12, 2), (4, 4)]


def test_a_shared_prompt_is_computed_once():
    core = make_core()
    submit(core, make_prompt([3] * 40)[0], tokens=1, n=4)
    assert sum(len(chunk.token_ids) for step in finish(core) for chunk in step.chunks) == 41 + 3


def test_freed_blocks_are_reused_before_new_memory_is_touched():
    core = make_core(prefix_caching=False)
    for _ in range(5):
        submit(core, make_prompt([3] * 9)[0])
        finish(core)
    assert {block for block, _ in core.executor.slots} == {0, 1, 2}


def test_each_step_is_launched_before_the_last_one_is_collected():
    core = make_core(is_async=True)
    prompt, labels = make_prompt([1, 2], [1])
    handle = submit(core, prompt, tokens=20)
    assert (len(finish(core)), core.executor.overlapped) == (20, 19)
    assert handle.output.outputs[0].token_ids == expected_answer(labels, 20)


def test_ranks_that_are_lost_with_two_steps_under_way():
    """The lost token would have crossed into long rope. Its step is run again with the short."""
    core = make_core(is_async=True, rope_switch=6)
    prompt, labels = make_prompt([1] * 3)
    executor = core.executor
    handle = submit(core, prompt, tokens=9)

    def lose():
        del executor.collect
        executor.launched.clear()
        executor.slots.clear()
        raise RanksLost("A rank died.")

    for _ in range(3):
        core.step()
    executor.collect = lose
    finish(core)
    assert handle.output.outputs[0].token_ids == expected_answer(labels, 9)


@BOTH
def test_a_step_that_runs_out_of_memory_shrinks_and_later_grows_back(is_async, caplog):
    core = make_core(is_async, blocks=300)
    prompt, labels = make_prompt([3] * 70, [1, 2, 3, 4])
    executor = core.executor
    scheduler = core.scheduler
    executor.most_tokens = 20
    executor.most_tiles = 1
    handle = submit(core, prompt)
    sizes = [len(step.chunks[0].token_ids) for step in finish(core)]
    assert handle.output.outputs[0].token_ids == expected_answer(labels, 3)
    assert sizes[:4] == [64, 32, 16, 16]
    assert (scheduler.token_limit.value, scheduler.encoder_limit.value) == (16, 4)
    assert "A step of 64 tokens ran out of memory" in caplog.text
    assert "lower max_num_batched_tiles" in caplog.text

    submit(core, make_prompt([1])[0], tokens=800)
    finish(core)
    assert (scheduler.token_limit.value, scheduler.encoder_limit.value) == (64, 32)


@BOTH
def test_a_request_that_no_step_has_room_for_fails_alone(is_async):
    core = make_core(is_async)
    core.executor.most_tiles = 0
    image, text = (submit(core, make_prompt([1], tiles)[0]) for tiles in ([1, 2], []))
    finish(core)
    assert "OutOfMemory: no room for the tiles" in image.output.error
    assert text.output.outputs[0].finish_reason == "length"
    assert core.scheduler.encoder_limit.value == 32


@BOTH
def test_ranks_that_are_lost_to_an_oom_get_smaller_steps_and_fail_no_request(is_async):
    core = make_core(is_async)
    prompt, labels = make_prompt([3] * 70)
    executor = core.executor
    compute = core.executor._compute

    def compute_on_ranks(step):
        try:
            return compute(step)
        except OutOfMemory as error:
            executor.launched.clear()
            raise RanksLost("A step failed.") from error

    executor.most_tokens = 3
    executor._compute = compute_on_ranks
    handle = submit(core, prompt, tokens=300)
    finish(core)
    assert handle.output.outputs[0].token_ids == expected_answer(labels, 300)
    assert core.scheduler.token_limit.value == 2  # and it has not grown back


@BOTH
def test_nan_that_spreads_over_a_shared_prefix_harms_no_other_request(is_async):
    core = make_core(is_async)
    prompt, labels = make_prompt([3] * 20)
    executor = core.executor
    compute = core.executor._compute

    def spread(step):
        results = compute(step)
        for chunk in step.chunks:
            if NAN in chunk.token_ids:
                executor.slots[executor.block_tables[chunk.seq_index, 0][0], 0] = (NAN,)
        return results

    executor._compute = spread
    bad = submit(core, make_prompt([3] * 20, tail=[NAN])[0])
    beside = submit(core, prompt)
    finish(core)
    later = submit(core, prompt)
    finish(core)
    assert "FloatingPointError" in bad.output.error
    for good in (beside, later):
        assert good.output.outputs[0].token_ids == expected_answer(labels, 3)


@BOTH
def test_a_request_that_keeps_crashing_the_ranks_is_isolated_and_fails_alone(is_async):
    core = make_core(is_async)
    compute = core.executor._compute

    def crash_on_poison(step):
        if any(POISON in chunk.token_ids for chunk in step.chunks):
            core.executor.launched.clear()
            core.executor.slots.clear()
            raise RanksLost("A rank died.")
        return compute(step)

    core.executor._compute = crash_on_poison
    prompt, labels = make_prompt([1, 2], [1])
    before = submit(core, prompt)
    bad = submit(core, make_prompt([POISON])[0])
    after = submit(core, make_prompt([2, 2])[0])
    finish(core)
    assert "RanksLost: A rank died." in bad.output.error
    assert before.output.outputs[0].token_ids == expected_answer(labels, 3)
    assert after.output.outputs[0].token_ids == expected_answer(make_prompt([2, 2])[1], 3)


@BOTH
def test_an_error_in_processing_an_output_fails_only_its_request(is_async):
    core = make_core(is_async)
    prompt, labels = make_prompt([1, 2])
    bad = submit(core, prompt, n=2)
    next(iter(core._outputs.values())).append = lambda *_: 1 / 0
    good = submit(core, prompt)
    finish(core)
    assert "ZeroDivisionError" in bad.output.error
    assert good.output.outputs[0].token_ids == expected_answer(labels, 3)
    assert core.scheduler.kv_cache.pool.num_free == core.scheduler.kv_cache.pool.size


def test_a_cache_salt_may_be_half_a_surrogate_pair():
    core = make_core()
    prompt, _ = make_prompt([1] * 8)
    cached = []
    for salt in ("\ud800", "\ud801", "\ud800"):
        handle = submit(core, replace(prompt, cache_salt=salt))
        finish(core)
        cached.append(handle.output.num_cached_tokens)
    assert cached == [0, 0, 8]
