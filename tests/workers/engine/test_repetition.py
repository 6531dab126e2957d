"""The loop guard: vLLM's rule, and the preset for documents."""

import random
import re

import pytest

from foveate import RepetitionDetectionParams, SamplingParams
from foveate.workers.engine.repetition import RepetitionDetector
from tests.support.answers import greedy

SENTENCE = "Hello, here is some text without a meaning, which shows how a printed page looks. "


def first_loop(token_ids, params=None, decode=None):
    """The length at which the detector ends the answer."""
    detector = RepetitionDetector(params, decode)
    return next((n for n, token in enumerate(token_ids, 1) if detector.push(token)), None)


def first_loop_in(text):
    """Splits tags as granite-docling's tokenizer does: a location is several tokens."""
    pieces = re.findall(r"</?(?!loc)[a-z]+>|><| ?[A-Za-z]+|\d+|.|\n", text)
    vocabulary = sorted(set(pieces))
    return first_loop(map(vocabulary.index, pieces), None, vocabulary.__getitem__)


def element(text, top):
    return f"<text><loc_60><loc_{top}><loc_253><loc_{top + 6}>{text}</text>\n"


@pytest.mark.parametrize("seed", range(100))
def test_it_ends_exactly_where_the_definition_says(seed):
    rng = random.Random(seed)
    smallest = rng.choice([0, 1, 3, 8])
    params = RepetitionDetectionParams(smallest + rng.randint(1, 9), smallest, rng.randint(2, 6))
    tokens = []
    for _ in range(8):
        tokens += rng.choices(range(4), k=rng.randint(1, 12)) * rng.randint(1, 6)
    ends = (
        end
        for end in range(1, len(tokens) + 1)
        for size in range(max(smallest, 1), params.max_pattern_size + 1)
        if tokens[:end][-size * params.min_count :] == tokens[:end][-size:] * params.min_count
    )
    assert first_loop(tokens, params) == next(ends, None)


@pytest.mark.parametrize(
    "text",
    [
        "<otsl><loc_0><loc_0><loc_0><loc_0>" + ("<fcel>0" * 20 + "<nl>") * 80 + "</otsl>",
        "<otsl>" + ("<fcel>0.00" * 6 + "<ecel>" * 30 + "<nl>") * 60,
        "|---" * 20 + "|\n" + ("| 0 " * 20 + "|\n") * 80,
        ("| n/a " * 10 + "|\n") * 60,
        ("<tr>" + "<td>0</td>" * 12 + "</tr>") * 60,
        ("0 " * 30 + "\n") * 60,
        "".join(element(SENTENCE, top) for top in range(10, 490, 6)),
        SENTENCE * 30,
        "".join(f"Chapter {n} " + ". " * 90 + f"{n}\n" for n in range(40)),
    ],
    ids=lambda text: text[:20],
)
def test_the_preset_leaves_honest_repetition_alone(text):
    assert first_loop_in(text) is None


@pytest.mark.parametrize(
    ("pattern", "within"),
    [
        (element("Page 1", 480), 150),
        (element(SENTENCE, 100) + element("Total", 200), 300),
        ("<otsl><loc_1><loc_2><loc_3><loc_4><fcel>0<fcel>0<nl></otsl>", 150),
        ("<ecel>", 1100),
        ("| 0 | 0 | 0 |\n", 2000),
        (SENTENCE, 1100),
        (". ", 1100),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_preset_ends_a_loop(pattern, within):
    assert first_loop_in(element("Title", 10) + pattern * 1200) < within


def test_the_output_has_its_own_reason_and_min_tokens_comes_first(tiny_llm):
    detection = {"max_pattern_size": 3, "min_count": 4}
    params = [
        greedy(30, allowed_token_ids=[70], **fields)
        for fields in (
            {"repetition_detection": detection},
            {"repetition_detection": detection, "min_tokens": 10},
            {"repetition_detection": {"max_pattern_size": 0}},
            {"repetition_detection": True},
        )
    ]
    answers = [output.outputs[0] for output in tiny_llm.generate(["Hi"] * 4, params)]
    ends = [(answer.finish_reason, len(answer.token_ids)) for answer in answers]
    assert ends == [("repetition", 4), ("repetition", 10), ("length", 30), ("length", 30)]
    assert answers[0].text == tiny_llm.get_tokenizer().decode([70] * 4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("on", "must be true, or a dict"),
        ({"max_pattern_size": 5}, "min_count must be a whole number of at least 2"),
        ({"max_pattern_size": 2, "min_pattern_size": 3, "min_count": 2}, "from 0 to 2"),
        ({"max_patern_size": 2}, "Did you mean 'max_pattern_size'"),
        ({"min_count": 3}, "needs max_pattern_size"),
    ],
)
def test_bad_parameters_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(repetition_detection=given)
