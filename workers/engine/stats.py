"""The engine's metrics, by their Prometheus names.

To add one, declare it in a table here. Record it in `StatsRecorder`, or return it from
`Scheduler.stats`. The server exposes every declared metric.
"""

import copy
import itertools
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter

from foveate.workers.engine.output_processor import OutputProcessor
from foveate.workers.engine.request_handle import RequestHandle

_SECONDS_BUCKETS = tuple(step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5, 7.5))
_COUNT_BUCKETS = tuple(float(step * 10**power) for power in range(6) for step in (1, 2, 5))
_COMPLETED = {"stop", "length", "repetition"}
# Names that end in "seconds" get the first buckets, and the others the second.
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Time between consecutive tokens of an output.",
    "request_time_per_output_token_seconds": "A request's mean time per token after the first.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "From a request's arrival to its first step.",
    "request_prefill_time_seconds": "From a request's first step to its first token.",
    "request_decode_time_seconds": "From a request's first token to its last.",
    "request_inference_time_seconds": "From a request's first step to its last token.",
    "request_render_duration_seconds": "Tokenizing a prompt, and decoding and tiling its images.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_prefill_kv_computed_tokens": "Prompt tokens that were not in the prefix cache.",
    "request_generation_tokens": "Tokens in all of a request's outputs.",
    "request_max_num_generation_tokens": "Tokens in a request's longest output.",
    "request_params_n": "A request's n parameter.",
    "iteration_tokens_total": "Tokens in a step.",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens processed.",
    "prompt_tokens_cached": "Prompt tokens that came from the prefix cache.",
    "generation_tokens": "Tokens generated.",
    "num_preemptions": "Sequences preempted for lack of KV blocks.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
    "mm_cache_queries": "Tiles looked up in the tile cache.",
    "mm_cache_hits": "Tiles found in the tile cache.",
    "encoder_tiles": "Tiles that went through the vision tower.",
    "encoder_seconds": "Time in the vision tower.",
    "spec_decode_num_drafts": "Drafts that a step verified.",
    "spec_decode_num_draft_tokens": "Tokens in those drafts.",
    "spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
}
GAUGES = {
    "num_requests_running": "Requests that are being computed.",
    "num_requests_waiting": "Requests that wait in the engine.",
    "num_requests_preprocessing": "Requests that an input thread works on, even if aborted.",
    "kv_cache_usage_perc": "The fraction of KV blocks in use, from 0 to 1.",
    "tile_cache_bytes": "Bytes of encoded tiles in the tile cache.",
}


@dataclass(slots=True)
class Histogram:
    bounds: tuple[float, ...]
    counts: Counter[int] = field(default_factory=Counter)  # by index of the upper bound
    total: float = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


def buckets_of(name: str) -> tuple[float, ...]:
    return _SECONDS_BUCKETS if name.endswith("seconds") else _COUNT_BUCKETS


@dataclass(slots=True)
class Stats:
    values: dict[str, float] = field(default_factory=lambda: dict.fromkeys(COUNTERS | GAUGES, 0))
    histograms: dict[str, Histogram] = field(
        default_factory=lambda: {name: Histogram(buckets_of(name)) for name in HISTOGRAMS}
    )
    finish_reasons: Counter[str] = field(default_factory=Counter)


class StatsRecorder:
    """Only `record_finished` runs outside the engine thread, so only it and readers take the lock.

    Metrics of the caches are counted by the scheduler, and merged in `LLMEngine.stats`.
    """

    def __init__(self) -> None:
        self.stats = Stats()
        self._lock = threading.RLock()

    def snapshot(self) -> Stats:
        with self._lock:
            return copy.deepcopy(self.stats)

    def record_step(self, num_tokens: int) -> None:
        if num_tokens:
            self.stats.histograms["iteration_tokens_total"].add(num_tokens)

    def record_drafts(self, drafts: Collection[list[int]]) -> None:
        self.stats.values["spec_decode_num_drafts"] += sum(map(bool, drafts))
        self.stats.values["spec_decode_num_draft_tokens"] += sum(map(len, drafts))

    def record_tokens(self, outputs: Collection[OutputProcessor], now: float) -> None:
        """Records one new token for each output."""
        self.stats.values["generation_tokens"] += len(outputs)
        # Most outputs got their previous token in the same step, so they are added together.
        for previous, group in itertools.groupby(outputs, attrgetter("last_token_time")):
            members = list(group)
            if previous:
                self.stats.histograms["inter_token_latency_seconds"].add(
                    now - previous, len(members)
                )
            else:
                for output in members:
                    if not output.handle.times.first_token:
                        self._record_first_token(output, now)
            for output in members:
                output.last_token_time = now

    def record_finished(self, handle: RequestHandle) -> None:
        reasons = [str(completion.finish_reason) for completion in handle.output.outputs]
        values = _request_measurements(handle) if set(reasons) <= _COMPLETED else {}
        with self._lock:
            self.stats.finish_reasons.update(reasons)
            for name, value in values.items():
                self.stats.histograms[name].add(value)

    def _record_first_token(self, output: OutputProcessor, now: float) -> None:
        output.handle.times.first_step = output.sequence.admitted_at
        output.handle.times.first_token = now
        self.stats.histograms["time_to_first_token_seconds"].add(now - output.handle.times.arrived)
        self.stats.values["prompt_tokens"] += output.sequence.prompt_length
        self.stats.values["prompt_tokens_cached"] += output.sequence.num_cached


def _request_measurements(handle: RequestHandle) -> dict[str, float]:
    times = handle.times
    now = time.monotonic()
    lengths = [len(completion.token_ids) for completion in handle.output.outputs]
    decoding = now - times.first_token
    prompt_tokens = len(handle.output.prompt_token_ids)
    values = {
        "e2e_request_latency_seconds": now - times.arrived,
        "request_queue_time_seconds": times.first_step - times.arrived,
        "request_prefill_time_seconds": times.first_token - times.first_step,
        "request_decode_time_seconds": decoding,
        "request_inference_time_seconds": now - times.first_step,
        "request_render_duration_seconds": times.preprocessing_seconds,
        "request_prompt_tokens": prompt_tokens,
        "request_prefill_kv_computed_tokens": prompt_tokens - handle.output.num_cached_tokens,
        "request_generation_tokens": sum(lengths),
        "request_max_num_generation_tokens": max(lengths),
        "request_params_n": len(lengths),
    }
    if max(lengths) > 1:
        values["request_time_per_output_token_seconds"] = decoding / (max(lengths) - 1)
    return values
