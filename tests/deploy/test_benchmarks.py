"""The benchmark client's token counts are correct. No test checks a timing."""

import subprocess
import sys

from benchmarks.support.engines import Endpoint
from benchmarks.support.workloads import DESCRIBE
from tests.support.pictures import picture
from tests.support.server import KEY, about


def test_the_load_benchmark(server, monkeypatch, request):
    def run(*flags):
        command = [sys.executable, "-m", "benchmarks.load", f"{server.url}/v1", *flags]
        return subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    done = run("--sizes", "64x64", "300x30", "--concurrency", "1", "3", "--max-tokens", "20")
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()[4:]]
    square, wide = (
        str(server.chat("tiny", about(picture(*size), question=DESCRIBE)).usage.prompt_tokens)
        for size in ((64, 64), (300, 30))
    )
    assert [[*row[:3], row[-1]] for row in rows] == [
        [size, clients, tokens, "0"]
        for size, tokens in (("64x64", square), ("300x30", wide))
        for clients in "13"
    ]
    assert "Unknown field 'colour'" in run("--extra", '{"colour": 1}').stderr


def test_an_endpoint_as_a_peer(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    peer, image = Endpoint(f"{server.url}/v1"), picture(64, 64)
    extra = {"ignore_eos": True, "return_token_ids": True}
    expected = server.chat("tiny", about(image, question=DESCRIBE, detail="low"), 9, extra)
    assert peer.answer([peer.prepare(image)], [DESCRIBE], 9, False) == [
        expected.choices[0].token_ids
    ]
