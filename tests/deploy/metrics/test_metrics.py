import pytest

from tests.support.pictures import picture
from tests.support.server import about

NAMES = (
    *("prompt_tokens_total", "prompt_tokens_cached_total", "generation_tokens_total"),
    *("prefix_cache_queries_total", "prefix_cache_hits_total", "request_success_total"),
    *("mm_cache_queries_total", "mm_cache_hits_total", "encoder_tiles_total"),
    *("time_to_first_token_seconds_count", "inter_token_latency_seconds_count"),
    *("request_prompt_tokens_sum", "request_generation_tokens_sum", "encoder_seconds_total"),
    *("e2e_request_latency_seconds_sum", "request_queue_time_seconds_sum"),
    *("request_prefill_time_seconds_sum", "request_decode_time_seconds_sum"),
)


@pytest.mark.parametrize(("model", "tiles"), [("tiny", 10), ("phi", 2)])
def test_the_metrics_agree_with_the_responses(server, model, tiles):
    def readings():
        server.wait_until_idle(model)
        return {name: server.metric(name, model) for name in NAMES}

    before, image = readings(), picture(90, 90, 1234)
    extra = {"ignore_eos": True, "mm_processor_kwargs": {"num_crops": 1} if model == "phi" else {}}
    # The second request hits the prefix cache. The third, with another salt, only the encoder's.
    usages = [
        server.chat(model, about(image), 5, extra | {"cache_salt": salt}).usage for salt in "aab"
    ]
    server.wait_for(model, request_success_total=before["request_success_total"] + 3)
    grown = {name: value - before[name] for name, value in readings().items()}

    prompts = sum(usage.prompt_tokens for usage in usages)
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert cached > 0
    for name in ("prompt_tokens_total", "prefix_cache_queries_total", "request_prompt_tokens_sum"):
        assert grown[name] == prompts
    assert grown["prompt_tokens_cached_total"] == grown["prefix_cache_hits_total"] == cached
    assert grown["generation_tokens_total"] == grown["request_generation_tokens_sum"] == 15
    assert grown["request_success_total"] == grown["time_to_first_token_seconds_count"] == 3
    assert grown["inter_token_latency_seconds_count"] == 12
    assert grown["encoder_tiles_total"] == tiles <= grown["mm_cache_hits_total"]
    assert grown["mm_cache_queries_total"] == tiles + grown["mm_cache_hits_total"]
    parts = [grown[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")]
    assert sum(parts) == pytest.approx(grown["e2e_request_latency_seconds_sum"])
    assert 0 < grown["encoder_seconds_total"] < parts[1]
