"""Both samplers against transformers' logits processors, and against arithmetic done by hand."""

import math
import random
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from foveate import SamplingParams
from foveate.models.kernels.reference import Kernels
from foveate.workers.sampling import sampler
from foveate.workers.sampling.batch_sampler import Samples
from foveate.workers.sampling.constraint import mask_of
from foveate.workers.step import NO_TOKEN, SamplingMetadata
from tests.support.gpu import DEVICE, HAS_GPU, gpu_kernels

KERNELS = Kernels(torch.device("cpu"), torch.float32)


def by_row(logits, draws):
    return sampler.sample(logits.clone(), draws, KERNELS)


def batched(logits, draws, carried=None):
    kernels = gpu_kernels(torch.float32) if HAS_GPU else KERNELS
    return Samples(logits.to(DEVICE, copy=True), draws, kernels, carried).wait()


@pytest.fixture(params=[by_row, batched])
def sample(request):
    return request.param


def draw_many(sample, logits, params, count):
    draws = [SamplingMetadata(params, 1234, generated) for generated in range(count)]
    return Counter(result.token_id for result in sample(logits.repeat(count, 1), draws))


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
def test_the_distribution(sample, fields, warpers):
    logits, params = (
        torch.tensor([0.5, 2.0, -1.0, 1.2, 0.0, 1.7, -0.4, 0.9]),
        SamplingParams(**fields),
    )
    scores = logits[None] / params.temperature
    for warper in warpers:
        scores = warper(None, scores)
    counts = draw_many(sample, logits, params, 6000)
    for token, share in enumerate(scores[0].softmax(-1).tolist()):
        assert abs(counts[token] - 6000 * share) <= 4.5 * math.sqrt(6000 * share * (1 - share))


def test_a_nucleus_of_hundreds_of_tokens(sample):
    logits = torch.linspace(0, -1, 1000 if sample is by_row else 100)  # only that one has a limit
    kept = TopPLogitsWarper(0.5)(None, logits[None])[0].isfinite().nonzero().flatten().tolist()
    assert len(kept) > 0.3 * len(logits)
    assert sorted(draw_many(sample, logits, SamplingParams(top_p=0.5), 6 * len(logits))) == kept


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
def test_penalties_and_bias(sample, fields, expected):
    draw = SamplingMetadata(
        SamplingParams(temperature=0, **fields), 0, generated=3, history=[2, 0, 0, 1]
    )
    assert sample(torch.tensor([[3.0, 2.8, 2.5, 2.0]]), [draw])[0].token_id == expected


def test_logprobs_are_the_models_own_and_include_the_chosen_token(sample):
    params = SamplingParams(temperature=0.3, logprobs=2, logit_bias={0: 100})
    (result,) = sample(torch.tensor([[0.1, 0.6, 0.3]]).log(), [SamplingMetadata(params, 0, 0)])
    shown = [(token, round(math.exp(logprob), 5), rank) for token, logprob, rank in result.logprobs]
    assert shown == [(0, 0.1, 3), (1, 0.6, 1), (2, 0.3, 2)]


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_p": 0.5}])
def test_nan_is_never_a_token(fields):
    logits, draws = (
        torch.tensor([[1.0, torch.nan], [0, 99]]),
        [SamplingMetadata(SamplingParams(**fields), 0, 0)] * 2,
    )
    with pytest.raises(FloatingPointError):
        by_row(logits, draws)
    assert [result.token_id for result in batched(logits, draws)] == [NO_TOKEN, 1]


def mixed_draws(rng, count, **choices):
    """Each row has its own mixture of settings, for a vocabulary of 45."""

    def draw():
        settings = {
            "presence_penalty": [0, 1.5],
            "frequency_penalty": [0, 0.7],
            "repetition_penalty": [1, 1.8],
            "logit_bias": [None, {rng.randrange(45): 2.5}],
            "logprobs": [None, 0, 1, 4],
            **choices,
        }
        params = SamplingParams(**{name: rng.choice(values) for name, values in settings.items()})
        history, banned = rng.choices(range(45), k=60), rng.sample(range(45), rng.choice([0, 9]))
        allowed = rng.choice([None, mask_of(rng.sample(range(rng.choice([20, 45])), 15))])
        return SamplingMetadata(
            params, rng.getrandbits(56), 25, rng.choice([(), history]), banned, allowed
        )

    return torch.tensor([[rng.gauss(0, 2) for _ in range(45)] for _ in range(count)]), [
        draw() for _ in range(count)
    ]


def test_the_samplers_agree_on_a_mixed_batch_where_chance_plays_no_part():
    logits, draws = mixed_draws(random.Random(0), 200, temperature=[0, 0.7], top_k=[1])
    for got, expected in zip(batched(logits, draws), by_row(logits, draws), strict=True):
        assert got.token_id == expected.token_id
        assert (got.logprobs is None) == (expected.logprobs is None)
        assert (got.logprobs or []) == [pytest.approx(e, abs=1e-5) for e in expected.logprobs or ()]


def test_a_batched_row_draws_what_it_draws_alone():
    shaping = {"temperature": [0, 3], "top_k": [0, 5], "top_p": [1, 0.6], "min_p": [0, 0.3]}
    logits, draws = mixed_draws(random.Random(1), 120, **shaping)
    alone = [batched(row[None], [draw])[0] for row, draw in zip(logits, draws, strict=True)]
    assert [r.token_id for r in batched(logits, draws)] == [r.token_id for r in alone]


def test_a_token_that_is_still_on_the_device_is_penalised():
    draw = SamplingMetadata(
        SamplingParams(temperature=0, presence_penalty=1), 0, 1, history=[2, -2]
    )
    carried = torch.tensor([1, 0], device=DEVICE)
    assert batched(torch.tensor([[3.0, 2.8, 2.5]]), [draw], carried)[0].token_id == 1


def test_ids_outside_the_vocabulary_reach_no_other_row():
    params = SamplingParams(temperature=0, repetition_penalty=2)
    draws = [SamplingMetadata(params, 0, 0, [2], banned=[2]), SamplingMetadata(params, 0, 0, [-1])]
    assert [r.token_id for r in batched(torch.tensor([[2.0, 3], [3, 2]]), draws)] == [1, 0]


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
