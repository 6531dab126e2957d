"""Compares an output with the expected values from an independent source."""

from dataclasses import dataclass, replace
from unittest import mock

import pytest

from foveate import SamplingParams


@dataclass
class Expected:
    prompt: dict
    prompt_token_ids: list
    token_ids: list
    logprobs: list
    tolerance: float = 2e-3

    @property
    def params(self):
        return greedy(len(self.token_ids), logprobs=1)

    def check(self, output):
        answer = output.outputs[0]
        assert output.error is None
        assert output.prompt_token_ids == self.prompt_token_ids
        assert answer.token_ids == self.token_ids
        steps = zip(answer.logprobs, answer.token_ids, strict=True)
        logprobs = [step[token].logprob for step, token in steps]
        assert logprobs == pytest.approx(self.logprobs, abs=self.tolerance)


def greedy(tokens, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True, **fields})


def check_together(llm, cases):
    cases = list(cases)
    outputs = llm.generate([c.prompt for c in cases], [c.params for c in cases], use_tqdm=False)
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)
    return outputs


def check_with_drafts(llm, cases):
    """Each case drafts from its expected tokens: a random model's text does not give them back."""
    cases = list(cases)
    for case in cases:
        with predicting(llm, case.token_ids):
            params = replace(case.params, prediction="the tokens")
            case.check(llm.generate(case.prompt, params, use_tqdm=False)[0])
    assert llm._engine.stats().values["spec_decode_num_accepted_tokens"] > 0


def predicting(llm, token_ids):
    """Makes any prediction stand for these tokens."""
    return mock.patch.object(llm._engine.core.token_decoder, "encode", return_value=token_ids)


def check_alone(llm, cases):
    return [check_together(llm, [case])[0] for case in cases]


def assert_same_answer(output, other):
    """Compares up to the first near tie, since batching reorders sums. Needs `logprobs=2`."""
    assert (output.error, other.error) == (None, None)
    assert output.prompt_token_ids == other.prompt_token_ids
    for actual, expected in zip(output.outputs[0].logprobs, other.outputs[0].logprobs, strict=True):
        (token, best), (_, second) = expected.items()
        if best.logprob - second.logprob < 1e-4:
            return
        assert next(iter(actual)) == token
        assert actual[token].logprob == pytest.approx(best.logprob, abs=1e-3)
