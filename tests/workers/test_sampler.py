"""The sampler against transformers' logits processors, and against arithmetic done by hand."""

import math
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from foveate import SamplingParams
from foveate.models.kernels.twins import Kernels
from foveate.workers.sampler import sample
from foveate.workers.step import Draw

KERNELS = Kernels(torch.device("cpu"), torch.float32)


def draw_many(logits, params, count):
    draws = [Draw(params, 1234, generated) for generated in range(count)]
    return Counter(result.token_id for result in sample(logits.repeat(count, 1), draws, KERNELS))


@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"top_p": 1e-9}, [TopPLogitsWarper(1e-9)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2, "min_p": 0.3, "top_k": 6, "top_p": 0.75},
            [MinPLogitsWarper(0.3), TopKLogitsWarper(6), TopPLogitsWarper(0.75)],
        ),
    ],
    ids=str,
)
def test_the_distribution(fields, warpers):
    logits, params = (
        torch.tensor([0.5, 2.0, -1.0, 1.2, 0.0, 1.7, -0.4, 0.9]),
        SamplingParams(**fields),
    )
    scores = logits[None] / params.temperature
    for warper in warpers:
        scores = warper(None, scores)
    counts = draw_many(logits, params, 6000)
    for token, share in enumerate(scores[0].softmax(-1).tolist()):
        assert abs(counts[token] - 6000 * share) <= 4.5 * math.sqrt(6000 * share * (1 - share))


def test_a_nucleus_of_hundreds_of_tokens():
    logits = torch.linspace(0, -1, 1000)
    kept = TopPLogitsWarper(0.5)(None, logits[None])[0].isfinite().nonzero().flatten().tolist()
    assert len(kept) > 300
    assert sorted(draw_many(logits, SamplingParams(top_p=0.5), 6000)) == kept


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 0),
        ({"presence_penalty": 0.4}, 0),
        ({"presence_penalty": 0.6}, 2),  # 2.4, 2.2, 2.5: the prompt's token is not penalised
        ({"frequency_penalty": 0.25}, 1),  # 2.5, 2.55, 2.5
        ({"repetition_penalty": 1.6}, 3),  # 1.875, 1.75, 1.5625, 2.0
        ({"logit_bias": {3: 1.1}}, 3),
        ({"logit_bias": {"0": -100}}, 1),
    ],
    ids=str,
)
def test_penalties_and_bias(fields, expected):
    draw = Draw(SamplingParams(temperature=0, **fields), 0, generated=3, history=[2, 0, 0, 1])
    assert sample(torch.tensor([[3.0, 2.8, 2.5, 2.0]]), [draw], KERNELS)[0].token_id == expected


def test_logprobs_are_the_models_own_and_include_the_chosen_token():
    params = SamplingParams(temperature=0.3, logprobs=2, logit_bias={0: 100})
    (result,) = sample(torch.tensor([[0.1, 0.6, 0.3]]).log(), [Draw(params, 0, 0)], KERNELS)
    shown = [(token, round(math.exp(logprob), 5), rank) for token, logprob, rank in result.logprobs]
    assert shown == [(0, 0.1, 3), (1, 0.6, 1), (2, 0.3, 2)]


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_p": 0.5}])
def test_nan_is_never_a_token(fields):
    with pytest.raises(FloatingPointError):
        sample(torch.tensor([[1.0, torch.nan]]), [Draw(SamplingParams(**fields), 0, 0)], KERNELS)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"min_tokens": 5, "max_tokens": 4},
        {"stop": [""]},
        {"stop_token_ids": 3},
        {"logit_bias": {1: 101}},
        {"logprobs": True},
        {"ignore_eos": "no"},
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)


def test_an_unknown_field_names_the_likely_intent():
    with pytest.raises(TypeError, match="Did you mean 'temperature'"):
        SamplingParams(temperatur=0)
