"""Models at their real sizes, with random weights."""

import pytest

from benchmarks import real_size
from benchmarks.support.random_models import PHI, QWEN_AWQ


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_it_answers_in_under_12_gb():
    (figures,) = real_size.measure(PHI, {})
    print(real_size.describe(figures))
    assert figures.new_tokens == real_size.NEW_TOKENS
    assert 8e9 < figures.peak_bytes < 12e9
    assert figures.max_model_len < 131072  # whose KV cache would take 103 GB


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_plan_is_within_15_percent_of_the_peak():
    stored, int8 = measured = list(real_size.measure(PHI, *real_size.FILLED))
    print(*map(real_size.describe, measured), sep="\n")
    for figures in measured:
        assert figures.planned_bytes == pytest.approx(figures.peak_bytes, rel=0.15)
    assert stored.peak_bytes - int8.peak_bytes > 3e9  # a byte for each of 3.7 billion weights


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_plan_is_within_3_percent_of_a_4_bit_models_weights():
    (figures,) = real_size.measure(QWEN_AWQ, {})
    print(real_size.describe(figures))
    assert figures.new_tokens == real_size.NEW_TOKENS
    assert figures.planned_weight_bytes == pytest.approx(figures.weight_bytes, rel=0.03)
    assert figures.weight_bytes < 7.2e9  # 16.6e9 in 16 bits
