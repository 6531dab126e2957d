"""A tensor-parallel worker: joins the process group, loads its shard, and runs steps."""

import logging
import time
import traceback
from dataclasses import replace
from typing import NamedTuple

import ray
import torch

from foveate.cluster.node.devices import own_cores, own_gpu
from foveate.cluster.parallel import collectives
from foveate.cluster.parallel.channel import Address, Channel, listen
from foveate.models.files import ModelFiles
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import LoadedModel
from foveate.workers.engine.gc_pauses import short_pauses
from foveate.workers.executor import OutOfMemory
from foveate.workers.loading import RankInfo, load_runner
from foveate.workers.memory.devices import choose_device
from foveate.workers.memory.machine import usable_cores

logger = logging.getLogger(__name__)

_ALL_REDUCE_ROUNDS = 50


class StepFailure(NamedTuple):
    """A rank's reply to a step that raised."""

    message: str
    trace: str
    oom: OutOfMemory | None  # the error, if it has this type


class RankDetails(NamedTuple):
    channel_address: Address  # where the engine connects
    store_address: collectives.StoreAddress | None  # where the ranks connect; only rank 0 has one
    device_type: str
    gpu: int  # its index among those that the rank sees


class RankWorker:
    def __init__(self, tp_group: TPGroup, options: EngineOptions) -> None:
        # Ray shows every GPU to an actor that reserved none.
        if not ray.get_gpu_ids():
            options = replace(options, device="cpu")
        elif options.device == "auto" and not torch.cuda.device_count():
            logger.warning("Ray gave this rank a GPU, but torch sees none: it runs on the CPU.")
        self._tp_group = tp_group
        self._options = options
        self._gpu = own_gpu()
        self._device = choose_device(options, self._gpu)
        self._host: str = ray.util.get_node_ip_address()
        self._listener = listen(self._host)
        self._rendezvous = None if tp_group.rank else collectives.Rendezvous(self._host)

    def details(self) -> RankDetails:
        return RankDetails(
            channel_address=(self._host, self._listener.getsockname()[1]),
            store_address=self._rendezvous.address if self._rendezvous else None,
            device_type=self._device.type,
            gpu=self._gpu,
        )

    def join(self, address: collectives.StoreAddress) -> None:
        self._tp_group = collectives.join(
            self._tp_group, self._host, address, self._rendezvous, self._device
        )

    def time_all_reduce(self) -> float:
        """Checks the result of an all-reduce, and returns its mean time in seconds."""
        size = self._tp_group.size
        for rounds in (1, _ALL_REDUCE_ROUNDS):  # the first round also sets up the connections
            start = time.perf_counter()
            for _ in range(rounds):
                x = torch.full((4096,), self._tp_group.rank + 1.0, device=self._device)
                if not (self._tp_group.all_reduce(x) == size * (size + 1) / 2).all():
                    raise ArithmeticError("the ranks' sum is wrong")
        return (time.perf_counter() - start) / _ALL_REDUCE_ROUNDS

    def load(self, files: ModelFiles, rank_info: RankInfo) -> LoadedModel:
        threads = self._options.num_threads or max(1, usable_cores() // rank_info.local_ranks)
        options = replace(self._options, num_threads=threads)
        self._cores = own_cores(threads)  # first, so that the weights go to these cores' memory
        self._runner, loaded = load_runner(
            options, files, replace(rank_info, tp_group=self._tp_group, gpu=self._gpu)
        )
        return loaded

    def serve(self, secret: bytes) -> None:
        """Runs the engine's calls on the model runner, until the engine disconnects."""
        with Channel.accept(self._listener, secret) as engine, short_pauses():
            while True:
                method, *arguments = engine.recv()
                try:
                    engine.send(getattr(self._runner, method)(*arguments))
                except Exception as error:
                    message = f"{type(error).__name__}: {error}"
                    oom = (
                        OutOfMemory(message, error.in_tower)
                        if isinstance(error, OutOfMemory)
                        else None
                    )
                    engine.send(StepFailure(message, traceback.format_exc(), oom))
