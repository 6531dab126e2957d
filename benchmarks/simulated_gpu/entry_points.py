"""Sends the same images through each entry point: `LLM`, `foveate batch` and `foveate serve`."""

import asyncio
import base64
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.support.client import question
from benchmarks.support.cpu_profile import cpu_profile
from benchmarks.support.server import running_server
from benchmarks.support.workloads import DESCRIBE
from foveate.cluster.ray_compat import NODE_RESOURCES_ENV


@dataclass(frozen=True)
class Job:
    model: str
    images: Path  # a folder
    answers: int  # that run at once
    tokens: int  # in each answer
    profile: bool = False


class Gap(NamedTuple):
    """Between two chunks of a stream."""

    end: float  # on the monotonic clock
    seconds: float


def chat(url: str) -> list[dict[str, object]]:
    return question(url, DESCRIBE, 1)["messages"]


def offline(job: Job) -> list[Gap]:
    _run("benchmarks.simulated_gpu.entry_points", job.model, job.images, job.answers, job.tokens)
    return []


def batch(job: Job) -> list[Gap]:
    output = job.images.with_name("answers")
    flags = ["--model", job.model, "--max-num-seqs", job.answers, "--max-tokens", job.tokens]
    # With a logical GPU, the job sizes its batches as for a real one.
    gpu = {NODE_RESOURCES_ENV: '{"GPU": 1}'}
    _run("foveate", "batch", job.images, output, "--prompt", DESCRIBE, *flags, **gpu)
    return []


def server(job: Job) -> list[Gap]:
    """As many streaming clients as answers. Each sends its next image when its answer ends."""
    gaps: list[Gap] = []

    async def client(session: aiohttp.ClientSession, url: str, paths: Iterator[Path]) -> None:
        for path in paths:
            image = f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}"
            async with session.post(url, json=question(image, DESCRIBE, job.tokens)) as response:
                response.raise_for_status()
                chunks = [(time.monotonic(), data) async for data in response.content.iter_any()]
            if b'"completion_tokens":%d,' % job.tokens not in b"".join(data for _, data in chunks):
                raise RuntimeError(f"An answer was cut short: {chunks[-1][1][-300:]!r}")
            times = [moment for moment, data in chunks if b'"content"' in data]
            gaps.extend(Gap(end, end - start) for start, end in pairwise(times))

    async def clients(url: str) -> None:
        paths = iter(sorted(job.images.iterdir()))
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client(session, url, paths) for _ in range(job.answers)))

    flags = ["--max-num-seqs", str(job.answers)]
    with running_server(job.model, 1, *flags) as port, cpu_profile(job.profile):
        asyncio.run(clients(f"http://127.0.0.1:{port}/v1/chat/completions"))
    return gaps


ENTRY_POINTS = {"offline": offline, "batch": batch, "server": server}


def _run(module: str, *arguments: object, **variables: str) -> None:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def _answer_offline(model: str, folder: str, answers: str, tokens: str) -> None:
    from foveate import LLM, SamplingParams

    with LLM(model, max_num_seqs=int(answers)) as llm:
        chats = [chat(str(path)) for path in sorted(Path(folder).iterdir())]
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=int(tokens)))
    if any(len(output.outputs[0].token_ids) != int(tokens) for output in outputs):
        sys.exit("An answer was cut short.")


if __name__ == "__main__":
    _answer_offline(*sys.argv[1:])
