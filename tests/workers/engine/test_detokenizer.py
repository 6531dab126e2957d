import itertools
import random
import re

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from foveate.processors.tokenizer import Tokenizer
from foveate.workers.engine.detokenizer import Detokenizer, StopStrings, TokenDecoder

TEXT = " a naïve 猫 👩‍👩‍👧 says ½ , a ."


def byte_fallback_tokenizer():
    """SentencePiece's steps: a space piece, byte tokens, and the first space dropped."""
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.fixture(params=["byte level", "byte fallback"])
def tokenizer(request, tiny):
    byte_level = request.param == "byte level"
    loaded = AutoTokenizer.from_pretrained(tiny) if byte_level else byte_fallback_tokenizer()
    return Tokenizer(loaded, re.compile("<image>"))


def pieces_of(tokenizer, token_ids, skip=True):
    detokenizer = Detokenizer(TokenDecoder(tokenizer), skip)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


def test_no_character_is_split_and_no_space_is_lost(tokenizer):
    assert "".join(pieces_of(tokenizer, tokenizer.encode(TEXT))) == TEXT
    assert pieces_of(tokenizer, tokenizer.encode("猫")) == ["", "", "猫", ""]


def test_special_tokens_are_shown_only_on_request(tokenizer):
    ids = [*tokenizer.encode("é"), tokenizer.eos_id, 10**6, *tokenizer.encode(" a")]
    assert "".join(pieces_of(tokenizer, ids)) == "é a"
    assert "".join(pieces_of(tokenizer, ids, False)) == f"é{tokenizer.named_tokens['eos_token']} a"


def test_invalid_bytes_are_not_held_for_ever(tokenizer):
    stray = tokenizer.encode("é")[1]
    pieces = pieces_of(tokenizer, [stray] * 50)
    assert "".join(pieces) == "\ufffd" * 50
    assert len(pieces[-1]) <= 4


def test_random_bytes_read_as_transformers_reads_them_whole(tiny):
    theirs = AutoTokenizer.from_pretrained(tiny)
    rng = random.Random(0)
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(tiny), re.compile("<image>"))
    for _ in range(500):
        ids = rng.choices([*range(256), *tokenizer.encode("猫👩é" * 30)], k=30)
        assert "".join(pieces_of(tokenizer, ids)) == theirs.decode(ids)


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_never_leaks_however_the_text_is_cut(keep):
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        text = "".join(rng.choices("abc", k=20))
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(ends)[0 if keep else 1]] if ends else text
        cuts = [0, *sorted(rng.sample(range(20), 9)), 20]
        watcher = StopStrings(stops, keep)
        shown = ""
        stop = None
        for start, end in itertools.pairwise(cuts):
            piece, stop = watcher.push(text[start:end], may_stop=True)
            shown += piece
            if stop:
                break
        assert (shown + watcher.flush(), stop is not None) == (expected, bool(ends))
