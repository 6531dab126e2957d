"""Models at their real sizes, with random weights: memory, first token and tokens/s."""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.support.limit import Limit
from benchmarks.support.random_models import (
    DEEPSEEK,
    PHI,
    QWEN,
    QWEN_AWQ,
    RandomModel,
    bytes_per_token,
    save_weights,
)
from benchmarks.support.worker import peak_memory
from benchmarks.support.workloads import photograph
from foveate import LLM, SamplingParams
from foveate.models.families.loader import read_model_config
from foveate.models.footprint import bytes_held
from foveate.models.loading.checkpoint import Checkpoint
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.machine import usable_cores
from foveate.workers.plan_report import PlanReport

NEW_TOKENS = 33
MODELS = {"phi": PHI, "deepseek": DEEPSEEK, "qwen": QWEN, "qwen-awq": QWEN_AWQ}
# A context that is short enough to fill, so that the peak can be compared with the plan.
FILLED = ({"max_model_len": 1024}, {"max_model_len": 1024, "quantization": "int8"})


class Figures(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    load_seconds: float
    first_token_seconds: float
    step_seconds: float  # the median
    step_bytes: float  # weights, and the float32 keys and values
    peak_bytes: int
    planned_bytes: int
    weight_bytes: int
    planned_weight_bytes: int
    max_model_len: int


def _save(model: RandomModel, folder: Path) -> None:
    save_weights(model.save_config(folder), folder, torch.device("cpu"))


def _answer(model: RandomModel, folder: Path, options: dict[str, Any]) -> Figures:
    parsed = EngineOptions.parse({"model": folder, "device": "cpu", **options})
    plan = PlanReport(parsed, Hardware.measure(parsed)).plan
    began = time.perf_counter()
    with LLM(folder, device="cpu", **options) as llm:
        load_seconds = time.perf_counter() - began
        weight_bytes = bytes_held(llm._engine.core.executor._model)
        loaded = time.perf_counter()
        image = photograph(model.image_size, "real size")
        prompt = {"prompt": model.prompt, "multi_modal_data": {"image": image}}
        params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        handle = llm._engine.submit(prompt, params)
        times = [time.perf_counter() for piece in handle.stream() for _ in piece.token_ids]
        prompt_tokens = len(handle.result().prompt_token_ids)
        if parsed.max_model_len:  # the largest step, which also takes the rest of the KV cache
            longest = {"prompt_token_ids": [100] * (parsed.max_model_len - 1)}
            llm.generate(longest, SamplingParams(max_tokens=1), use_tqdm=False)
    config = read_model_config(Checkpoint(folder))
    context = prompt_tokens + NEW_TOKENS / 2
    return Figures(
        prompt_tokens=prompt_tokens,
        new_tokens=len(times),
        load_seconds=load_seconds,
        first_token_seconds=times[0] - loaded,
        step_seconds=median(np.diff(times)),
        step_bytes=bytes_per_token(config, context, 1 if parsed.quantization else 2, 4),
        peak_bytes=peak_memory(),
        planned_bytes=plan.total_bytes - plan.image_bytes,  # its one image is small
        weight_bytes=weight_bytes,
        planned_weight_bytes=plan.weight_bytes,
        max_model_len=plan.max_model_len,
    )


def measure(model: RandomModel, *option_sets: dict[str, Any]) -> Iterator[Figures]:
    """Each part in a new process, so that generating the weights does not count as peak memory."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        pool.submit(_save, model, Path(name)).result()
        for options in option_sets:
            yield pool.submit(_answer, model, Path(name), options).result()


def describe(figures: Figures) -> str:
    return (
        f"Loaded in {figures.load_seconds:.0f} s. The first token after {figures.prompt_tokens} of "
        f"prompt took {figures.first_token_seconds:.1f} s, then {1 / figures.step_seconds:.2f} "
        f"tokens/s. Peak memory: {figures.peak_bytes / 1e9:.2f} GB, of "
        f"{figures.planned_bytes / 1e9:.2f} GB planned. Weights: "
        f"{figures.weight_bytes / 1e9:.3f} GB, of {figures.planned_weight_bytes / 1e9:.3f} planned."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_size", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--filled", action="store_true", help="fill the KV cache, also with int8")
    arguments = parser.parse_args()
    option_sets = FILLED if arguments.filled else ({},)
    for model in map(MODELS.__getitem__, arguments.models):
        before = Limit.measure(usable_cores())
        for options, figures in zip(option_sets, measure(model, *option_sets), strict=True):
            limit = Limit.best_of([before, Limit.measure(usable_cores())]).byte_rate
            share = figures.step_bytes / figures.step_seconds / limit
            print(f"{model.name} {options or ''}", describe(figures), sep="\n")
            read = f"A step reads {figures.step_bytes / 1e9:.2f} GB"
            print(f"{read}, at {share:.0%} of {limit / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
