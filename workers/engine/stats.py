"""What an engine has done so far, as plain data, under the names that its metrics have."""

import copy
import threading
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from foveate.workers.engine.request_handle import RequestHandle

_SECONDS = tuple(step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5, 7.5))
_COUNTS = tuple(float(step * 10**power) for power in range(6) for step in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "From one token of an answer to the next.",
    "request_time_per_output_token_seconds": "A request's mean time for a token after the first.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "From a request's arrival to its first step.",
    "request_prefill_time_seconds": "From a request's first step to its first token.",
    "request_decode_time_seconds": "From a request's first token to its last.",
    "request_inference_time_seconds": "From a request's first step to its last token.",
    "request_render_duration_seconds": "Tokenizing a prompt, and decoding and tiling its images.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_prefill_kv_computed_tokens": "Tokens in a prompt that no cache gave.",
    "request_generation_tokens": "Tokens in all of a request's answers.",
    "request_max_num_generation_tokens": "Tokens in a request's longest answer.",
    "request_params_n": "Answers that a request asked for.",
    "iteration_tokens_total": "Tokens in a step.",
}
COUNTERS = {
    "prompt_tokens": "Tokens in the prompts that have been computed.",
    "prompt_tokens_cached": "Of those, the ones that the prefix cache gave.",
    "generation_tokens": "Tokens written.",
    "num_preemptions": "Times that an answer gave up its KV blocks.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
    "mm_cache_queries": "Tiles looked up in the tile cache.",
    "mm_cache_hits": "Tiles found in the tile cache.",
    "encoder_tiles": "Tiles that went through the vision tower.",
    "encoder_seconds": "Time in the vision tower.",
}
GAUGES = {
    "num_requests_running": "Requests that are being computed.",
    "num_requests_waiting": "Requests that wait in the engine.",
    "kv_cache_usage_perc": "The share of KV blocks that answers hold, from 0 to 1.",
    "tile_cache_bytes": "The size of the encoded tiles that are kept.",
}


@dataclass(slots=True)
class Histogram:
    description: str
    bounds: tuple[float, ...]
    counts: list[int]  # for each bound, and then for larger values
    total: float = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


def _histograms() -> dict[str, Histogram]:
    bounds = {name: _SECONDS if name.endswith("seconds") else _COUNTS for name in _HISTOGRAMS}
    return {n: Histogram(_HISTOGRAMS[n], own, [0] * (len(own) + 1)) for n, own in bounds.items()}


@dataclass(slots=True)
class Stats:
    values: dict[str, float] = field(default_factory=lambda: dict.fromkeys(COUNTERS | GAUGES, 0))
    histograms: dict[str, Histogram] = field(default_factory=_histograms)
    finish_reasons: Counter[str] = field(default_factory=Counter)  # of answers


class Recorder:
    """The engine's thread writes to `stats` directly. Requests end in any thread."""

    def __init__(self) -> None:
        self.stats = Stats()
        self._lock = threading.RLock()

    def snapshot(self) -> Stats:
        with self._lock:
            return copy.deepcopy(self.stats)

    def request_ended(self, handle: RequestHandle) -> None:
        reasons = [str(answer.finish_reason) for answer in handle.output.outputs]
        values = _measurements(handle) if set(reasons) <= {"stop", "length"} else {}
        with self._lock:
            self.stats.finish_reasons.update(reasons)
            for name, value in values.items():
                self.stats.histograms[name].add(value)


def _measurements(handle: RequestHandle) -> dict[str, float]:
    output, times, now = handle.output, handle.times, time.monotonic()
    lengths = [len(answer.token_ids) for answer in output.outputs]
    decoding, prompt_tokens = now - times.first_token, len(output.prompt_token_ids)
    values = {
        "e2e_request_latency_seconds": now - times.arrived,
        "request_queue_time_seconds": times.first_step - times.arrived,
        "request_prefill_time_seconds": times.first_token - times.first_step,
        "request_decode_time_seconds": decoding,
        "request_inference_time_seconds": now - times.first_step,
        "request_render_duration_seconds": times.rendering,
        "request_prompt_tokens": prompt_tokens,
        "request_prefill_kv_computed_tokens": prompt_tokens - output.num_cached_tokens,
        "request_generation_tokens": sum(lengths),
        "request_max_num_generation_tokens": max(lengths),
        "request_params_n": len(lengths),
    }
    if max(lengths) > 1:
        values["request_time_per_output_token_seconds"] = decoding / (max(lengths) - 1)
    return values
