"""What is drafted, and how much of it."""

import random

import pytest

from foveate.workers.config.speculative import SpeculativeConfig
from foveate.workers.drafts.drafter import Draft, Drafter
from foveate.workers.drafts.policy import policy_for
from foveate.workers.drafts.sources import as_prose, count_predicted

CPU = policy_for("cpu", 256)
TEXT = list(range(100, 400))


def decode(answer, prediction=(), text_layer=()):
    """Returns the number of steps, and of those whose draft was wrong."""
    drafter = Drafter(SpeculativeConfig(), [], prediction, text_layer)
    done = 1
    steps = 0
    rejected = 0
    while done < len(answer):
        drafter.update(answer[:done])
        draft = CPU.choose({0: drafter.draft()}, 1, 31).get(0, [])
        while draft and draft[:1] == answer[done : done + 1]:
            del draft[0]
            done += 1
        done += 1
        steps += 1
        rejected += bool(draft)
    return steps, rejected


def test_drafts_resume_after_markup_omissions_and_another_order():
    answer = [1, 2, *TEXT[200:], 3, 4, 5, *TEXT[:80], *TEXT[90:200]]
    steps, _ = decode(answer, text_layer=TEXT)
    assert steps < len(answer) / 4


def test_drafts_keep_their_place_in_a_source_that_repeats_itself():
    table = [token for row in range(30) for token in (100 + row, *[7, 8] * 6)]
    assert decode(table, prediction=table)[0] < len(table) / 8


def test_a_source_with_the_same_words_in_another_order_is_soon_given_up():
    rng = random.Random(0)
    answer = rng.choices(range(30), k=2000)
    assert decode(answer, text_layer=rng.choices(range(30), k=2000))[1] < len(answer) / 20


def test_of_equal_matches_the_prediction_comes_before_the_text_layer_and_ngrams():
    config = SpeculativeConfig(ngram=True)
    sources = [[9, 1, 2, 30], [9, 1, 2, 40]]
    for expected in (30, 40, 50):
        drafter = Drafter(config, [9, 1, 2, 50], *sources)
        drafter.update([9, 1, 2, 50, 1, 2])
        assert drafter.draft().token_ids[0] == expected
        sources[expected > 30] = []


def test_drafts_are_shorter_when_less_is_accepted_or_the_batch_is_fuller():
    def length(hit_rate, batch):
        draft = Draft(TEXT[:17], [hit_rate**n for n in range(1, 18)])
        chosen = CPU.choose(dict.fromkeys(range(batch), draft), batch, CPU.max_rows - batch)
        return sum(map(len, chosen.values())) / batch

    assert length(0.99, 1) > length(0.7, 1) > length(0.2, 1) == 0
    assert length(0.99, 1) > length(0.99, 4) > length(0.99, 32) == 0
    assert length(0.7, 16) == 0


def test_a_text_layer_loses_its_line_breaks_and_ligatures():
    assert (
        as_prose("The ﬁrst\r\nadip\ufffeiscing  well-known\n") == "The first adipiscing well-known"
    )


@pytest.mark.parametrize(
    ("prediction", "answer", "accepted"),
    [
        ("abcdefgh", "abcdefgh", 8),
        ("a", "a", 1),
        ("abcdXfgh", "abcdefgh", 7),
        ("efghabcd", "abcdefgh", 8),
        ("abcdabcd", "abcd", 4),
        ("hgfedcba", "abcdefgh", 0),
    ],
)
def test_the_predicted_tokens_in_an_answer(prediction, answer, accepted):
    assert count_predicted(prediction.encode(), answer.encode()) == accepted
