"""transformers' tower with our decoder on two ranks, in a batch job and behind the server."""

import pytest
import transformers

from foveate import LLM
from tests.support import architectures
from tests.support.answers import check_alone, check_together
from tests.support.jobs import Job, column_by_id
from tests.support.server import Server, about


@pytest.fixture(scope="module")
def paddle(tmp_path_factory):
    """Its positions have three axes, and its one KV head is copied to both ranks."""
    return architectures.built("paddleocr_vl", tmp_path_factory.mktemp("paddleocr_vl"))


def text_of(tiny, expected):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.folder)
    return tokenizer.decode(expected.token_ids, skip_special_tokens=True)


@pytest.mark.slow
def test_two_ranks(nodes, paddle):
    options = {"dtype": "float32", "tensor_parallel_size": 2, "max_num_batched_tokens": 64}
    with nodes.job(), LLM(paddle.folder, **options) as llm:
        check_together(llm, paddle.expected)
        assert all(output.num_cached_tokens for output in check_alone(llm, paddle.expected))


@pytest.mark.slow
def test_a_batch_job(nodes, paddle, tmp_path):
    case, expected = paddle.cases[0], paddle.expected[0]
    (tmp_path / "in").mkdir()
    case.images[0].save(tmp_path / "in/good.png")
    (tmp_path / "in/bad.png").write_bytes(b"not an image")
    arguments = [tmp_path / "in", tmp_path / "out", "--model", paddle.folder]
    arguments += ["--prompt", case.question, "--max-tokens", len(expected.token_ids)]
    arguments += ["--ignore-eos", "--temperature", 0, "--dtype", "float32", "--device", "cpu"]
    arguments += ["--max-num-batched-tokens", 64]  # which the whole-model backend would refuse
    arguments += ["--address", nodes.address]
    assert str(len(expected.prompt_token_ids)) in Job(*arguments, "--dry-run").finish()
    Job(*arguments).finish()
    texts = column_by_id(tmp_path / "out", "generated_text")
    assert texts[str(tmp_path / "in/good.png")] == text_of(paddle, expected)
    assert column_by_id(tmp_path / "out", "error")[str(tmp_path / "in/bad.png")]


@pytest.mark.slow
def test_the_server(paddle, tmp_path):
    case, expected = paddle.cases[2], paddle.expected[2]
    models = [{"model": str(paddle.folder), "served_model_name": "ocr"}]
    messages = about(*case.images, question=case.question)
    flags = ("--dtype", "float32", "--max-num-batched-tokens", "64")
    with Server(tmp_path, *flags, settings={"models": models}) as server:
        tokens = len(expected.token_ids)
        reply = server.chat("ocr", messages, tokens, {"ignore_eos": True}, temperature=0)
        counted = server.post("/tokenize", {"model": "ocr", "messages": messages}).json()
    assert reply.choices[0].message.content == text_of(paddle, expected)
    assert counted["tokens"] == expected.prompt_token_ids
