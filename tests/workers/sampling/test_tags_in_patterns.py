"""Structured output that contains a tag which is one token of the model."""

import json
import re

import pytest

from foveate import LLM, SamplingParams
from tests.support.tool_templates import save_tool_checkpoint, scripted

THOUGHT = "<think>Hm</think>4"


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(save_tool_checkpoint(tmp_path_factory.mktemp("tags")), num_threads=1) as llm:
        yield llm


def answers(llm, structure, n=1):
    params = SamplingParams(n=n, seed=0, max_tokens=100, structured_outputs=structure)
    return llm.generate("Answer:", params, use_tqdm=False)[0].outputs


@pytest.mark.parametrize(
    ("structure", "text"),
    [
        ({"regex": "<think>[^<]*</think>[0-9]"}, THOUGHT),
        ({"regex": r"\x3cthink>.*<\/think>[0-9]"}, THOUGHT),
        ({"choice": [THOUGHT, "<think>No"]}, THOUGHT),
        ({"json": {"enum": [THOUGHT]}}, json.dumps(THOUGHT)),
        ({"grammar": 'root ::= "<think>" [A-Za-z]* "</think>" [0-9]'}, THOUGHT),
        ({"grammar": "start: <think> /[^<]*/ </think> /[0-9]/"}, THOUGHT),
        ({"regex": r"\[ARGS\][0-9]"}, "[ARGS]4"),
    ],
)
def test_the_model_writes_the_tag_with_its_own_token(llm, structure, text):
    tokenizer = llm.get_tokenizer()
    with scripted(llm, text):
        (answer,) = answers(llm, structure)
    assert (answer.text, answer.finish_reason) == (text, "stop")
    written = [n for n in answer.token_ids if n != tokenizer.eos_token_id]
    assert written == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("tag", ["<think>", "<image>", "<end_of_utterance>"])
def test_random_answers_keep_to_the_pattern(llm, tag):
    pattern = f"(?s:.{{9}}){tag}[aé]"
    for answer in answers(llm, {"regex": pattern}, n=8):
        assert re.fullmatch(pattern, answer.text)
        assert answer.finish_reason == "stop"


def test_a_pattern_without_a_tag_allows_no_tag_token(llm):
    with scripted(llm, "<think>"):
        (answer,) = answers(llm, {"regex": ".{7}"})
    assert llm.get_tokenizer().convert_tokens_to_ids("<think>") not in answer.token_ids
