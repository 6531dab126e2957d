"""What a tensor-parallel worker does: join the others, load its shard, and run steps."""

import logging
import os
import time
import traceback
from dataclasses import replace
from typing import NamedTuple

import ray
import torch

from foveate.cluster.parallel import collectives
from foveate.cluster.parallel.channel import Address, Channel, listen
from foveate.models.files import ModelFiles
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import LoadedModel
from foveate.workers.executor import Executor, OutOfMemory
from foveate.workers.loading import RankInfo, load_runner
from foveate.workers.memory.devices import choose_device
from foveate.workers.memory.machine import usable_cores

logger = logging.getLogger(__name__)

_ALL_REDUCE_ROUNDS = 50


class StepFailure(NamedTuple):
    """A rank's reply to a step that raised."""

    message: str
    trace: str
    short_in_tower: bool | None = None  # None unless it ran out of memory


class RankWorker:
    def __init__(self, tp_group: TPGroup, options: EngineOptions) -> None:
        self._tp_group, self._options = tp_group, options
        # Ray shows every GPU to an actor that reserved none.
        if not ray.get_gpu_ids():
            self._options = replace(options, device="cpu")
        elif options.device == "auto" and not torch.cuda.device_count():
            logger.warning("Ray gave this rank a GPU, but torch sees none: it runs on the CPU.")
        self._device = choose_device(self._options)
        self._host: str = ray.util.get_node_ip_address()
        self._listener = listen(self._host)
        self._rendezvous = None if tp_group.rank else collectives.Rendezvous(self._host)
        self._runner: Executor

    def addresses(self) -> tuple[Address, collectives.StoreAddress | None, str, int]:
        """For the engine, for the other ranks, and the kind of device and process that it has."""
        meeting = self._rendezvous.address if self._rendezvous else None
        return (
            (self._host, self._listener.getsockname()[1]),
            meeting,
            self._device.type,
            os.getpid(),
        )

    def join(self, meeting: collectives.StoreAddress) -> None:
        own = self._rendezvous
        self._tp_group = collectives.join(self._tp_group, self._host, meeting, own, self._device)

    def time_all_reduce(self) -> float:
        """Checks the sum, and returns the seconds that one takes."""
        size = self._tp_group.size
        for count in (1, _ALL_REDUCE_ROUNDS):  # the first also connects
            began = time.perf_counter()
            for _ in range(count):
                own = torch.full((4096,), self._tp_group.rank + 1.0, device=self._device)
                if not (self._tp_group.all_reduce(own) == size * (size + 1) / 2).all():
                    raise ArithmeticError("the ranks' sum is wrong")
        return (time.perf_counter() - began) / _ALL_REDUCE_ROUNDS

    def load(self, files: ModelFiles, rank_info: RankInfo) -> LoadedModel:
        threads = self._options.num_threads or max(1, usable_cores() // rank_info.local_ranks)
        options = replace(self._options, num_threads=threads)
        self._runner, loaded = load_runner(
            options, files, replace(rank_info, tp_group=self._tp_group)
        )
        return loaded

    def serve(self, secret: bytes) -> None:
        """Replies to every call of the runner, until the engine hangs up."""
        with Channel.accept(self._listener, secret) as engine:
            while True:
                method, *arguments = engine.recv()
                try:
                    engine.send(getattr(self._runner, method)(*arguments))
                except Exception as error:
                    message, trace = f"{type(error).__name__}: {error}", traceback.format_exc()
                    short = error.in_tower if isinstance(error, OutOfMemory) else None
                    engine.send(StepFailure(message, trace, short))
