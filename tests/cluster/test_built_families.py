"""Each family that transformers can build, on two ranks, in a batch job and behind the server."""

import pytest
import transformers

from foveate import LLM
from tests.support.answers import check_together
from tests.support.checkpoints.built import BUILDERS
from tests.support.jobs import Job, column_by_id
from tests.support.server import Server, about

QUICK = "qwen3_5_moe"  # its heads, experts and recurrent states split unevenly


def text_of(family, expected):
    """Keeps streamed text, which a byte-fallback decoder replaces if an invalid byte follows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(family.folder)
    ids = expected.token_ids
    texts = [tokenizer.decode(ids[:end], skip_special_tokens=True) for end in range(len(ids) + 1)]
    streamed = [text for text in texts if "\ufffd" not in text][-1]
    return streamed + texts[-1][len(streamed) :]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != QUICK)) for name in BUILDERS],
)
def test_two_ranks(nodes, built, name):
    family = built(name)
    with nodes.job(), LLM(family.folder, dtype="float32", tensor_parallel_size=2) as llm:
        check_together(llm, family.expected)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_batch_job(nodes, built, tmp_path, name, ranks):
    family = built(name)
    case, expected = family.cases[1], family.expected[1]
    (tmp_path / "in").mkdir()
    case.images[0].save(tmp_path / "in/good.png")
    (tmp_path / "in/bad.png").write_bytes(b"not an image")
    arguments = [tmp_path / "in", tmp_path / "out", "--model", family.folder]
    arguments += ["--prompt", case.question, "--max-tokens", len(expected.token_ids)]
    arguments += ["--ignore-eos", "--temperature", 0, "--dtype", "float32", "--device", "cpu"]
    arguments += ["--tensor-parallel-size", ranks, "--address", nodes.address]
    if ranks == 1:
        assert str(len(expected.prompt_token_ids)) in Job(*arguments, "--dry-run").finish()
    Job(*arguments).finish()
    texts = column_by_id(tmp_path / "out", "generated_text")
    assert texts[str(tmp_path / "in/good.png")] == text_of(family, expected)
    assert column_by_id(tmp_path / "out", "error")[str(tmp_path / "in/bad.png")]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_the_server(built, tmp_path, name):
    family = built(name)
    case, expected = family.cases[3], family.expected[3]
    models = [
        {
            "model": str(family.folder),
            "served_model_name": str(ranks),
            "tensor_parallel_size": ranks,
        }
        for ranks in (1, 2)
    ]
    messages = about(*case.images, question=case.question)
    with Server(tmp_path, "--dtype", "float32", settings={"models": models}) as server:
        for model in ("1", "2"):
            reply = server.chat(
                model, messages, len(expected.token_ids), {"ignore_eos": True}, temperature=0
            )
            assert reply.choices[0].message.content == text_of(family, expected)
        counted = server.post("/tokenize", {"model": "1", "messages": messages}).json()
    assert counted["tokens"] == expected.prompt_token_ids
    has_grids = name != "gemma3"  # whose image is one tile
    assert [bool(image["grids"]) for image in counted["images"]] == [has_grids] * 3
