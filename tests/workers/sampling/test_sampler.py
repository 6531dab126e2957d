"""The sampler against transformers' logits processors, and against hand-computed values."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from foveate import SamplingParams
from foveate.models.kernels.reference import Kernels
from foveate.workers import transfers
from foveate.workers.memory.estimate import SAMPLER_BYTES_PER_LOGIT
from foveate.workers.sampling import random_sampling
from foveate.workers.sampling.constraint import Constraint, bitmask_of
from foveate.workers.sampling.metadata import (
    NO_TOKEN,
    SamplingMetadata,
    SamplingState,
    SequenceSettings,
    worst_case,
)
from foveate.workers.sampling.sampler import Sampler
from tests.support.gpu import DEVICE, HAS_GPU, gpu_kernels

CPU_KERNELS = Kernels(torch.device("cpu"), torch.float32)


@dataclass
class Row:
    params: SamplingParams
    seed: int = 0
    prompt: list = field(default_factory=list)
    output: list = field(default_factory=list)
    banned: list = field(default_factory=list)
    allowed: list | None = None


def metadata_of(rows):
    metadata = SamplingMetadata()
    for index, row in enumerate(rows):
        bitmask = bitmask_of(row.allowed) if row.allowed else None
        constraint = Constraint(bitmask=bitmask, bad_words=[[token] for token in row.banned])
        state = SamplingState(row.params, row.seed, 0, constraint, frozenset())
        state.write_row(metadata, index, index, row.prompt + row.output, len(row.prompt))
    return metadata


@pytest.fixture(params=["cpu", "gpu"])
def sample(request, monkeypatch):
    """Without a GPU, "gpu" runs on the CPU with the GPU's noise."""
    on_gpu = request.param == "gpu" and HAS_GPU
    if request.param == "gpu":
        monkeypatch.setattr(random_sampling, "add_cpu_gumbel_noise", CPU_KERNELS.add_gumbel_noise)
    device = DEVICE if on_gpu else "cpu"
    kernels = gpu_kernels(torch.float32) if on_gpu else CPU_KERNELS

    sampler = Sampler(kernels)

    def run(logits, rows):
        metadata = rows if isinstance(rows, SamplingMetadata) else metadata_of(rows)
        return sampler.sample(logits.to(device, copy=True), metadata).wait()

    return run


def sample_many(sample, logits, params, count):
    """The tokens of one long output, whose logits never change."""
    rows = [Row(params, 1234, output=[0] * generated) for generated in range(count)]
    return Counter(sample(logits.repeat(count, 1), rows).token_ids)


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
    ids=lambda value: str(value) if isinstance(value, dict) else None,
)
def test_the_distribution(sample, fields, warpers):
    logits = torch.tensor([0.5, 2.0, -1.0, 1.2, 0.0, 1.7, -0.4, 0.9])
    params = SamplingParams(**fields)
    scores = logits[None] / params.temperature
    for warper in warpers:
        scores = warper(None, scores)
    counts = sample_many(sample, logits, params, 6000)
    for token, share in enumerate(scores[0].softmax(-1).tolist()):
        assert abs(counts[token] - 6000 * share) <= 4.5 * math.sqrt(6000 * share * (1 - share))


@pytest.mark.parametrize("fields", [{"top_p": 0.5}, {"top_k": 380}, {"top_k": 900, "top_p": 0.5}])
def test_a_nucleus_of_hundreds_of_tokens(sample, fields):
    logits = torch.linspace(0, -1, 1000)
    scores = TopKLogitsWarper(fields.get("top_k", 1000))(None, logits[None])
    kept = TopPLogitsWarper(fields.get("top_p", 1))(None, scores)[0].isfinite().nonzero().flatten()
    assert len(kept) > 300
    assert sorted(sample_many(sample, logits, SamplingParams(**fields), 5000)) == kept.tolist()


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
    row = Row(SamplingParams(temperature=0, **fields), prompt=[2], output=[0, 0, 1])
    assert sample(torch.tensor([[3.0, 2.8, 2.5, 2.0]]), [row]).token_ids == [expected]


def test_logprobs_are_the_models_own_and_include_the_chosen_token(sample):
    params = SamplingParams(temperature=0.3, logprobs=2, logit_bias={0: 100})
    logprobs = sample(torch.tensor([[0.1, 0.6, 0.3]]).log(), [Row(params)]).logprobs[0]
    shown = [(token, round(math.exp(logprob), 5), rank) for token, logprob, rank in logprobs]
    assert shown == [(0, 0.1, 3), (1, 0.6, 1), (2, 0.3, 2)]


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_p": 0.5}, {"logprobs": 1}])
def test_nan_is_never_a_token(sample, fields):
    logits = torch.tensor([[1.0, torch.nan], [0, 99]])
    assert sample(logits, [Row(SamplingParams(**fields))] * 2).token_ids == [NO_TOKEN, 1]


def mixed_rows(rng, count, **choices):
    """Each row has its own mixture of settings, for a vocabulary of 45."""
    settings = {
        "presence_penalty": [0, 1.5],
        "frequency_penalty": [0, 0.7],
        "repetition_penalty": [1, 1.8],
        "logit_bias": [None, *({rng.randrange(45): 2.5} for _ in range(2))],
        "logprobs": [None, 0, 1, 4],
        **choices,
    }
    rows = [
        Row(
            SamplingParams(**{name: rng.choice(values) for name, values in settings.items()}),
            seed=rng.getrandbits(56),
            prompt=rng.choices(range(45), k=35),
            output=rng.choices(range(45), k=25),
            banned=rng.sample(range(45), rng.choice([0, 9])),
            allowed=rng.choice([None, rng.sample(range(rng.choice([20, 45])), 15)]),
        )
        for _ in range(count)
    ]
    return torch.tensor([[rng.gauss(0, 2) for _ in range(45)] for _ in rows]), rows


def best_token(logits, row):
    """By transformers' repetition penalty, and OpenAI's formula for the other two."""
    params = row.params
    logits = logits.clone()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    repetition = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
    scores = repetition(torch.tensor([row.prompt + row.output]), logits[None])[0].tolist()
    for token, count in Counter(row.output).items():
        scores[token] -= count * params.frequency_penalty + params.presence_penalty
    return max(set(row.allowed or range(45)) - set(row.banned), key=scores.__getitem__)


def test_a_mixed_batch_where_chance_plays_no_part(sample):
    logits, rows = mixed_rows(random.Random(0), 200, temperature=[0, 0.7], top_k=[1])
    output = sample(logits, rows)
    assert output.token_ids == list(map(best_token, logits, rows))
    for index, (row, token) in enumerate(zip(rows, output.token_ids, strict=True)):
        assert (index in output.logprobs) == (row.params.logprobs is not None)
        if row.params.logprobs is not None:
            logprobs = logits[index].log_softmax(-1).tolist()
            ranked = sorted(range(45), key=logprobs.__getitem__, reverse=True)
            tokens = dict.fromkeys([token, *ranked[: row.params.logprobs]])
            expected = [(n, logprobs[n], ranked.index(n) + 1) for n in tokens]
            assert output.logprobs[index] == [pytest.approx(e, abs=1e-5) for e in expected]


def test_a_row_samples_the_same_token_alone_and_in_a_batch(sample):
    shaping = {"temperature": [0, 3], "top_k": [0, 5], "top_p": [1, 0.6], "min_p": [0, 0.3]}
    logits, rows = mixed_rows(random.Random(1), 120, **shaping)
    alone = [sample(x[None], [row]).token_ids[0] for x, row in zip(logits, rows, strict=True)]
    assert sample(logits, rows).token_ids == alone


def test_histories_that_are_kept_give_the_tokens_of_whole_histories(sample):
    """Sequences move between rows, verify drafts, are sent again, and pass on their index."""
    rng = random.Random(2)
    rows = {}
    states = {}
    for _ in range(60):
        for seq_index in rng.sample(range(12), 2):
            row = rows[seq_index] = mixed_rows(rng, 1, temperature=[0])[1][0]
            row.prompt = row.prompt[: rng.randint(1, 4)]
            row.output = []
            row.allowed = None
            constraint = Constraint(bad_words=[[token] for token in row.banned])
            states[seq_index] = SamplingState(row.params, 0, 0, constraint, frozenset())
        states[rng.choice(list(states))].forget_sent()
        metadata = SamplingMetadata()
        whole = []
        for seq_index in rng.sample(list(rows), len(rows) - 1):
            row = rows[seq_index]
            row.output = row.output + rng.choices(range(45), k=rng.randint(1, 3))
            tokens = (row.prompt + row.output, len(row.prompt))
            states[seq_index].write_row(metadata, len(whole), seq_index, *tokens)
            whole.append(row)
            draft = rng.choices(range(6), k=rng.choice([0, 3]))
            for end in range(1, len(draft) + 1):
                states[seq_index].write_draft_row(metadata, len(whole), *tokens, draft[:end])
                whole.append(replace(row, output=row.output + draft[:end]))
        logits = torch.tensor([[rng.gauss(0, 1) + (n < 6) for n in range(45)] for _ in whole])
        assert sample(logits, metadata).token_ids == list(map(best_token, logits, whole))


def test_a_draft_token_outside_the_vocabulary_penalises_no_other_row(sample):
    params = SamplingParams(temperature=0, presence_penalty=2)
    state = SamplingState(params, 0, 0, Constraint(), frozenset())
    metadata = SamplingMetadata()
    state.write_row(metadata, 0, 0, [2], 1)
    state.write_draft_row(metadata, 1, [2], 1, [3])  # 3 would be the next row's token 0
    assert sample(torch.tensor([[1.0, 0.5, 0.0]] * 3), metadata).token_ids == [0, 0, 0]


def test_ids_outside_the_vocabulary_reach_no_other_row(sample):
    params = SamplingParams(temperature=0, repetition_penalty=2)
    rows = [Row(params, prompt=[2], banned=[2]), Row(params, prompt=[-1])]
    assert sample(torch.tensor([[2.0, 3], [3, 2]]), rows).token_ids == [1, 0]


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


TIED = torch.tensor([0.0, 2.0, 1.0, 2.0, 1.0, 2.0, 1.0, -1.0])


@pytest.mark.parametrize(
    "fields", [{"top_k": 1}, {"top_p": 1e-3}, {"temperature": 1e-6}, {"top_k": 2, "top_p": 0.1}]
)
def test_settings_that_leave_one_token_break_a_tie_as_greedy_does(sample, fields):
    assert sample_many(sample, TIED, SamplingParams(**fields), 50) == {TIED.argmax().item(): 50}


@pytest.mark.parametrize(
    ("fields", "warper"),
    [
        ({"top_k": 2}, TopKLogitsWarper(2)),
        ({"top_k": 4}, TopKLogitsWarper(4)),
        ({"top_p": 0.3}, TopPLogitsWarper(0.3)),
        ({"top_p": 0.8}, TopPLogitsWarper(0.8)),
        ({"min_p": 1}, MinPLogitsWarper(1)),
    ],
)
def test_a_cutoff_keeps_as_many_tied_tokens_as_transformers(sample, fields, warper):
    scores = warper(None, TIED[None])[0]
    sampled = list(sample_many(sample, TIED, SamplingParams(**fields), 400))
    assert sorted(TIED[sampled].tolist()) == sorted(scores[scores.isfinite()].tolist())


def test_a_small_temperature_is_not_raised(sample):
    logits = torch.tensor([1.0, 0.999])
    share = (logits / 1e-3).softmax(-1)[0].item()
    counts = sample_many(sample, logits, SamplingParams(temperature=1e-3), 2000)
    assert abs(counts[0] - 2000 * share) <= 4.5 * math.sqrt(2000 * share * (1 - share))


def test_tied_logprobs_have_one_order_in_any_batch(sample):
    logits = torch.randint(4, (300,), generator=torch.Generator().manual_seed(0)).float()
    logits[[250, 40]] = 5
    ranked = logits.sort(descending=True, stable=True).indices.tolist()
    rows = [Row(SamplingParams(temperature=0, logprobs=count)) for count in (1, 4, 20)]
    together = sample(logits.repeat(3, 1), rows).logprobs
    for index, row in enumerate(rows):
        assert sample(logits[None], [row]).logprobs[0] == together[index]
        found = [(entry.rank, entry.token_id) for entry in together[index]]
        assert found == list(enumerate(ranked[: row.params.logprobs], 1))


def test_biases_and_allowed_tokens_are_uploaded_once(sample, monkeypatch):
    sent = []

    def upload(arrays, device):
        sent.append(sum(array.nbytes for array in arrays.values()))
        return transfers.upload_joined(arrays, device)

    for module in ("sampler", "logits_processors"):
        monkeypatch.setattr(f"foveate.workers.sampling.{module}.upload", upload)
    logits = torch.arange(4000.0).repeat(3, 1) / 4000
    added = {
        1: SequenceSettings(logit_bias=dict.fromkeys(range(300), 5.0)),
        2: SequenceSettings(logit_bias={7: 5.0, 3000: 9.0}, allowed=bitmask_of(range(2000))),
        3: SequenceSettings(allowed=bitmask_of(range(50))),
    }
    first = SamplingMetadata(added=added, seq_indices={0: 1, 1: 2, 2: 3})
    assert sample(logits, first).token_ids == [299, 7, 49]
    sent.clear()
    assert sample(logits, SamplingMetadata(seq_indices={0: 3, 1: 1, 2: 2})).token_ids == [
        49,
        299,
        7,
    ]
    assert sum(sent) < 100
    # A forced token replaces the kept mask, and a new sequence replaces all that its index had.
    last = SamplingMetadata(
        added={2: SequenceSettings()}, seq_indices={0: 2, 1: 3}, allowed={1: bitmask_of([60])}
    )
    assert sample(logits, last).token_ids == [3999, 60, 3999]


def test_the_memory_plan_has_the_samplers_peak():
    rows = 64
    vocab_size = 20_000
    metadata = worst_case(rows, max_logprobs=5)
    with torch.profiler.profile(profile_memory=True) as trace:
        Sampler(CPU_KERNELS).sample(torch.randn(rows, vocab_size), metadata)
    events = trace.profiler.kineto_results.events()
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    peak = max(accumulate(changes)) / (rows * vocab_size)
    assert 0.8 * SAMPLER_BYTES_PER_LOGIT < peak <= SAMPLER_BYTES_PER_LOGIT
