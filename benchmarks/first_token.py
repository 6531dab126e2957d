"""Qwen3-VL-2B at its real size, with random weights: the first token beside transformers."""

import argparse
import contextlib
import functools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.support.limit import Limit
from benchmarks.support.random_models import QWEN, bytes_per_token, save_weights
from benchmarks.support.token_clock import TokenClock
from benchmarks.support.workloads import photograph
from foveate import LLM, SamplingParams
from foveate.workers.memory.machine import usable_cores

NEW_TOKENS = 17
_WARM_UP_SIZE = (64, 64)


class Run(NamedTuple):
    prompt_tokens: int
    times: list[float]  # of each token, in seconds since the request
    token_ids: list[int]


@functools.cache
def _engine(folder: Path) -> LLM:
    return LLM(folder, device="cpu", max_model_len=2048)


def _run_foveate(folder: Path, size: tuple[int, int], seed: str) -> Run:
    engine = _engine(folder)._engine
    prompt = {"prompt": QWEN.prompt, "multi_modal_data": {"image": photograph(size, seed)}}
    began = time.perf_counter()
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    handle = engine.submit(prompt, params)
    times = [time.perf_counter() - began for piece in handle.stream() for _ in piece.token_ids]
    output = handle.result()
    return Run(len(output.prompt_token_ids), times, output.outputs[0].token_ids)


@functools.cache
def _peer(folder: Path, dtype: str) -> Any:
    from tests.support.checkpoints import qwen_vl

    return qwen_vl.reference(folder, getattr(torch, dtype))


def _run_transformers(dtype: str, folder: Path, size: tuple[int, int], seed: str) -> Run:
    peer = _peer(folder, dtype)
    image = photograph(size, seed)
    clock = TokenClock()
    inputs = peer.processor(text=QWEN.prompt, images=[image], return_tensors="pt")
    (tokens,) = peer.model.generate(
        **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, logits_processor=[clock]
    )
    length = inputs["input_ids"].shape[1]
    return Run(length, clock.times, tokens[length:].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_token", description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=["float32", "bfloat16"], default=["float32"])
    arguments = parser.parse_args()
    engines = {"Foveate": _run_foveate} | {
        f"transformers, {dtype}": functools.partial(_run_transformers, dtype)
        for dtype in arguments.peers
    }
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    limits = []
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folder = Path(temporary)
        config = QWEN.save_config(folder)
        save_weights(config, folder, torch.device("cpu"))
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in engines}
        for name, run in engines.items():
            pools[name].submit(run, folder, _WARM_UP_SIZE, "warm-up").result()
        for number in range(arguments.runs):  # the engines take turns, on a new image each round
            limits.append(Limit.measure(usable_cores()))
            for name, run in engines.items():
                job = pools[name].submit(run, folder, QWEN.image_size, str(number))
                runs[name].append(job.result())

    limit = Limit.best_of(limits)
    ours = runs["Foveate"]
    print(f"{ours[0].prompt_tokens} prompt tokens. Best (worst) of {arguments.runs} runs.\n")
    print("| Engine | First token, s | Ratio | Decode, tokens/s | Same tokens |")
    print("|---|--:|--:|--:|--:|")
    for name, own in runs.items():
        first = sorted(run.times[0] for run in own)
        rates = sorted(1 / median(np.diff(run.times)) for run in own)
        ratio = first[0] / min(run.times[0] for run in ours)
        same = sum(run.token_ids == other.token_ids for run, other in zip(own, ours, strict=True))
        print(
            f"| {name} | {first[0]:.1f} ({first[-1]:.1f}) | {ratio:.2f} | "
            f"{rates[-1]:.2f} ({rates[0]:.2f}) | {same} of {len(own)} |"
        )
    step_bytes = bytes_per_token(config, ours[0].prompt_tokens + NEW_TOKENS / 2, 2, 4)
    shares = sorted(step_bytes / median(np.diff(run.times)) / limit.byte_rate for run in ours)
    print(
        f"\nFoveate's decode step reads {step_bytes / 1e9:.2f} GB, at {shares[-1]:.0%} "
        f"({shares[0]:.0%}) of {limit.byte_rate / 1e9:.1f} GB/s. "
        f"The FMA peak is {limit.flop_rate / 1e9:.0f} GFLOP/s."
    )


if __name__ == "__main__":
    main()
