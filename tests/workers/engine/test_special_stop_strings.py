"""Stop strings that contain special tokens, which the text leaves out by default."""

import re

import pytest
import torch
from transformers import AutoTokenizer, StopStringCriteria

from foveate import SamplingParams
from foveate.processors.tokenizer import Tokenizer
from foveate.workers.engine.detokenizer import Detokenizer, StopStrings, TokenDecoder

ANSWER = "a<row_1_col_1>b<global-img>c<row_1_col_1><global-img>d"


def stream(tiny, token_ids, stops):
    """Returns the text, the number of tokens used, and the stop string."""
    decoder = TokenDecoder(Tokenizer(AutoTokenizer.from_pretrained(tiny), re.compile("<image>")))
    detokenizer = Detokenizer(decoder, skip_special_tokens=True)
    watcher = StopStrings(stops, False, decoder.special_tokens_in(*stops))
    text = ""
    for count, token_id in enumerate(token_ids, 1):
        piece, stop = watcher.push(detokenizer.push(token_id), True, token_id)
        text += piece
        if stop:
            return text, count, stop
    return text + watcher.flush(), len(token_ids), None


@pytest.mark.parametrize(
    "stop", ["<global-img>", "c<row_1_col_1>", "<row_1_col_1><global-img>", "<global-img>d"]
)
def test_it_stops_where_transformers_does(tiny, stop):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    token_ids = tokenizer.encode(ANSWER)
    criteria = StopStringCriteria(tokenizer, [stop])
    count = next(n for n in range(1, 99) if criteria(torch.tensor([token_ids[:n]]), None))
    before = tokenizer.encode(ANSWER.partition(stop)[0])
    text = tokenizer.decode(before, skip_special_tokens=True)
    assert stream(tiny, token_ids, [stop]) == (text, count, stop)


def test_a_part_of_a_skipped_token_does_not_match(tiny):
    token_ids = AutoTokenizer.from_pretrained(tiny).encode(ANSWER)
    assert stream(tiny, token_ids, ["img", "<global-img>x"]) == ("abcd", len(token_ids), None)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("keep", [True, False])
def test_through_the_engine(tiny_llm, tiny_reference, skip, keep):
    stop = "<global-img>"
    token_id = tiny_reference.processor.tokenizer.convert_tokens_to_ids(stop)
    params = SamplingParams(
        allowed_token_ids=[token_id],
        stop=[stop],
        max_tokens=5,
        skip_special_tokens=skip,
        include_stop_str_in_output=keep,
    )
    (output,) = tiny_llm.generate("Hi", params)[0].outputs
    assert (output.token_ids, output.text, output.stop_reason) == ([token_id], stop * keep, stop)
