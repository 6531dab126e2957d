"""Each of a model's `lora_modules` is a model name."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.checkpoints.idefics3 import few_cases
from tests.support.server import about


def test_adapters_are_listed_and_answer_beside_their_base(server, tiny_cases, adapters):
    card = server.client.models.retrieve("everywhere")
    assert (card.parent, card.root) == ("tiny", str(adapters["everywhere"].folder))
    assert adapters.keys() <= {card.id for card in server.client.models.list()}
    expected = {"tiny": tiny_cases[0], **{name: one.cases[0] for name, one in adapters.items()}}
    extra = {"ignore_eos": True, "return_token_ids": True}
    messages = about(*few_cases()[0].images)
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda name: server.chat(name, messages, 8, extra), expected)
    for (name, case), reply in zip(expected.items(), replies, strict=True):
        assert (reply.model, reply.choices[0].token_ids) == (name, case.token_ids[:8])
