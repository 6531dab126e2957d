"""Tensor parallelism over NCCL with no Ray: rank 0 has the engine, and pipes to the other ranks.

NCCL refuses two ranks on one GPU. So a single GPU runs one rank, whose collectives still go through
NCCL, also inside CUDA graphs. A rehearsal runs two ranks over gloo.
"""

import logging
import multiprocessing
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from benchmarks.gpu.runner import Context, FallbackRecorder
from benchmarks.gpu.speed import seconds_of
from foveate.cluster.parallel import collectives
from foveate.models.files import resolve_files
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import LoadedModel
from foveate.workers.executor import Executor, Step, StepOutput
from foveate.workers.loading import RankInfo, load_runner
from foveate.workers.sampling.metadata import SamplingMetadata
from foveate.workers.startup import make_builder
from tests.support.checkpoints.built import build

_ALL_REDUCE_ROUNDS = 100
_ALL_REDUCE_ROWS = (1, 256)  # of 4,096 numbers, as in a decode step of a 7B model


class _PipeExecutor(Executor):
    def __init__(self, runner: Executor, pipes: list[Connection]) -> None:
        self._runner = runner
        self._pipes = pipes

    def launch(self, step: Step) -> None:
        size = 1 + len(self._pipes)
        for rank, pipe in enumerate(self._pipes, 1):
            pipe.send(("launch", step.for_rank(rank, size)))
        self._runner.launch(step.for_rank(0, size))

    def sample(self, metadata: SamplingMetadata) -> None:
        self._tell_others("sample", SamplingMetadata())
        self._runner.sample(metadata)

    def collect(self) -> StepOutput:
        self._tell_others("collect")
        return self._runner.collect()

    def close(self) -> None:
        self._tell_others("close")
        self._runner.close()

    def _tell_others(self, *call: Any) -> None:
        for pipe in self._pipes:
            pipe.send(call)


def check_ranks(context: Context) -> None:
    """A tiny Qwen3-VL with experts must give transformers' answers in float32."""
    size = 2 if context.rehearsal else min(2, torch.cuda.device_count())
    built = build("qwen3_vl_moe", context.scratch / "ranks")
    options = EngineOptions.parse(
        {
            "model": built.folder,
            "device": "cpu" if context.rehearsal else "auto",
            "dtype": "float32",
            "tensor_parallel_size": size,
            "max_num_seqs": 8,
            "kv_cache_memory_bytes": 2**24,
        }
    )
    store = context.scratch / "ranks-store"
    processes = multiprocessing.get_context("fork" if context.rehearsal else "spawn")
    pipes = []
    others = []
    for rank in range(1, size):
        ours, theirs = processes.Pipe()
        arguments = (context, options, store, rank, theirs)
        others.append(processes.Process(target=_serve, args=arguments, daemon=True))
        others[-1].start()
        theirs.close()
        pipes.append(ours)
    runner, loaded = _load(context, options, store, 0)
    all_loaded = [loaded, *(pipe.recv() for pipe in pipes)]
    builder = make_builder(options, resolve_files)
    with closing(builder.build(_PipeExecutor(runner, pipes), all_loaded)) as engine:
        handles = [engine.submit(case.prompt, case.params) for case in built.expected]
        for case, handle in zip(built.expected, handles, strict=True):
            case.check(handle.result())
    distributed.destroy_process_group()
    for process in others:
        process.join()
        if process.exitcode:
            raise RuntimeError(f"a rank ended with the code {process.exitcode}")


def _serve(
    context: Context, options: EngineOptions, store: Path, rank: int, pipe: Connection
) -> None:
    fallbacks = FallbackRecorder()
    logging.getLogger("foveate").addHandler(fallbacks)
    runner, loaded = _load(context, options, store, rank)
    pipe.send(loaded)
    method = None
    while method != "close":
        method, *arguments = pipe.recv()
        getattr(runner, method)(*arguments)
    distributed.destroy_process_group()
    if fallbacks.raised:
        raise RuntimeError(fallbacks.raised[0])


def _load(
    context: Context, options: EngineOptions, store: Path, rank: int
) -> tuple[Executor, LoadedModel]:
    size = options.tensor_parallel_size
    device = context.device if context.rehearsal else torch.device("cuda", rank)
    tp_group = collectives.join(TPGroup(rank, size), "127.0.0.1", str(store), None, device)
    rounds = 2 if context.rehearsal else _ALL_REDUCE_ROUNDS
    for rows in _ALL_REDUCE_ROWS:
        seconds = _time_all_reduce(tp_group, rows, device, rounds)
        if rank == 0:
            row = {"Backend": distributed.get_backend(), "Ranks": size, "Rows": rows}
            context.report("An all-reduce, outside a graph", row | {"µs": seconds * 1e6})
    rank_info = RankInfo(tp_group, local_ranks=size, on_ray=False, gpu=device.index or 0)
    return load_runner(options, resolve_files(options.file_request), rank_info)


def _time_all_reduce(tp_group: TPGroup, rows: int, device: torch.device, rounds: int) -> float:
    x = torch.full((rows, 4096), tp_group.rank + 1.0, dtype=torch.float16, device=device)
    if not (tp_group.all_reduce(x) == tp_group.size * (tp_group.size + 1) / 2).all():
        raise ArithmeticError("the ranks' sum is wrong")
    x.zero_()
    return seconds_of(lambda: [tp_group.all_reduce(x) for _ in range(rounds)], device) / rounds
