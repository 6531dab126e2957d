"""The executor for tensor parallelism: it sends steps to the ranks, and replaces lost ones."""

import contextlib
import logging
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from foveate.cluster.node.client import Interrupted, NodeClient, NodeLost
from foveate.cluster.node.resolution import resolve_for_ranks
from foveate.cluster.parallel.channel import Channel
from foveate.cluster.parallel.placement import Reservation
from foveate.cluster.parallel.rank import StepFailure
from foveate.cluster.parallel.worker_group import RankDied, WorkerGroup
from foveate.models.errors import ModelError
from foveate.models.files import ModelFiles
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import LoadedModel
from foveate.workers.executor import EngineStopped, OutOfMemory, RanksLost, StepOutput
from foveate.workers.loading import RankInfo

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_NODE_LOSS_SECONDS = 120  # Ray takes a while to declare a node dead and move its bundles
_GRACE_SECONDS = 2  # for the other ranks to report, once one has failed
_OBITUARY_SECONDS = 3


class RayExecutor:
    def __init__(
        self,
        nodes: NodeClient,
        options: EngineOptions,
        files: ModelFiles,
        config_summary: str,
        on_close: Callable[[], object],
    ) -> None:
        """`files` and `config_summary` are the engine's own, which every rank's must equal."""
        self._nodes, self._options, self._files = nodes, options, files
        self._config_summary, self._on_close = config_summary, on_close
        self._size = options.tensor_parallel_size
        self._reservation = Reservation(nodes, options, files.weight_bytes)
        self._channels: list[Channel] = []
        self._serving: list[Any] = []
        self._blocks: int | None = None
        self.worker_group: WorkerGroup
        self.loaded = self._build(retried=RankDied)
        # New ranks must have as many, since the scheduler keeps its plan.
        self._blocks = min(rank.plan.blocks for rank in self.loaded)

    def launch(self, step: Any) -> None:
        self._call("launch", step)

    def collect(self) -> StepOutput:
        output: StepOutput = self._call("collect", None)
        return output

    def interrupt(self) -> None:
        self._nodes.interrupt()

    def close(self) -> None:
        self._stop_ranks()
        self._on_close()

    def _call(self, method: str, step: Any) -> Any:
        """Calls every rank's runner, and returns what rank 0's gave."""
        if not self._channels:
            self._rebuild()
        replies = self._exchange(method, step)
        failures = [reply for reply in replies.values() if isinstance(reply, StepFailure)]
        short = (f for f in failures if f.short_in_tower is not None)
        shortage = next((OutOfMemory(f.message, bool(f.short_in_tower)) for f in short), None)
        if len(replies) == self._size:
            if not failures:
                return replies[0]
            if self._left_in_step(failures):
                logger.debug("%s", failures[0].trace)
                raise shortage or RuntimeError(failures[0].message)
        cause = self._cause(replies)
        self._stop_ranks()
        raise RanksLost(cause) from shortage

    def _exchange(self, method: str, step: Any) -> dict[int, Any]:
        """Replies by rank. It stops waiting soon after one fails, since the rest may hang."""
        replies: dict[int, Any] = {}
        pending, patience = list(self._channels), None
        with contextlib.suppress(OSError, EOFError):
            whole, call = None, (method,) if step is None else (method, step)
            for rank, channel in enumerate(pending):
                if step is None or (own := step.for_rank(rank, self._size)) is step:
                    channel.send_bytes(whole := whole or pickle.dumps(call, protocol=5))
                else:
                    channel.send_bytes(pickle.dumps((method, own), protocol=5))
            while pending and (ready := wait(pending, patience)):
                for channel in [channel for channel in pending if channel in ready]:
                    pending.remove(channel)
                    replies[self._channels.index(channel)] = reply = channel.recv()
                    patience = _GRACE_SECONDS if isinstance(reply, StepFailure) else patience
        return replies

    def _left_in_step(self, failures: list[StepFailure]) -> bool:
        """Whether the ranks agree on their collectives, and so can go on after these failures.

        On a GPU an error may have spoilt the device, or have come at different layers.
        """
        same = Counter(failure.message for failure in failures)[failures[0].message]
        return same == self._size and self.worker_group.device_type == "cpu"

    def _cause(self, replies: dict[int, Any]) -> str:
        if not self._nodes.connected:
            return "Ray has shut down."
        failed = [
            (rank, reply) for rank, reply in replies.items() if isinstance(reply, StepFailure)
        ]
        # When one rank dies, the others fail with errors about their connections.
        if death := self.worker_group.find_dead_rank(
            self._serving, 1 if failed else _OBITUARY_SECONDS
        ):
            return death
        if not failed:
            return "The connection to a rank broke."
        rank, failure = failed[0]
        logger.debug("%s", failure.trace)
        return f"A step failed in {self.worker_group.names[rank]}, with {failure.message}."

    def _rebuild(self) -> None:
        if not self._nodes.connected:
            raise EngineStopped("Its Ray cluster has shut down: make a new engine.")
        try:
            self._build(retried=ModelError)
        except (ModelError, Interrupted) as error:
            raise EngineStopped(f"Its ranks could not be rebuilt. {error}") from None

    def _build(self, retried: type[ModelError]) -> list[LoadedModel]:
        attempts, deadline = 0, time.monotonic() + _NODE_LOSS_SECONDS
        while True:
            try:
                return self._build_once()
            except ModelError as error:
                self._stop_ranks()
                is_node = isinstance(error, NodeLost)
                attempts += not (is_node and self._serving and time.monotonic() < deadline)
                if attempts >= _ATTEMPTS or not (is_node or isinstance(error, retried)):
                    raise
                logger.warning("%s Starting the ranks again.", error)
                self._nodes.sleep(1)

    def _build_once(self) -> list[LoadedModel]:
        nodes, options, places = self._nodes, self._options, self._reservation.placements()
        hosts = [place.node for place in places]
        nodes.release(keep=[nodes.local_node, *hosts])
        files = resolve_for_ranks(nodes, hosts, options.file_request, self._files)
        modules = {node: own.modules for node, own in files.items()}
        self.worker_group = worker_group = WorkerGroup(
            nodes, places, modules, replace(options, hf_token=None)
        )
        rank_infos = [
            (files[n], RankInfo(local_ranks=hosts.count(n), blocks=self._blocks)) for n in hosts
        ]
        loaded: list[LoadedModel] = worker_group.call_each("load the model", "load", rank_infos)
        for name, rank in zip(worker_group.names, loaded, strict=True):
            if rank.config != self._config_summary:
                raise ModelError(
                    f"The model's config comes out differently for {name} than for the engine: "
                    "give all nodes the same packages, or leave out trust_remote_code."
                )
            if rank.dtype != loaded[0].dtype:
                raise ModelError(
                    f"The GPU of {name} prefers another type than rank 0's: set dtype."
                )
        self._connect(worker_group)
        return loaded

    def _connect(self, worker_group: WorkerGroup) -> None:
        secret = secrets.token_bytes(32)
        self._serving = worker_group.submit("serve", [(secret,)] * self._size)
        for name, address, serving in zip(
            worker_group.names, worker_group.addresses, self._serving, strict=True
        ):
            try:
                channel = Channel.connect(address, secret)
            except OSError as error:
                raise RankDied(
                    f"Cannot connect to {name} at port {address[1]} ({error}): let the nodes "
                    "reach each other on all TCP ports."
                ) from None
            self._channels.append(channel)
            # A machine that vanishes closes no connection, but Ray notices.
            serving.future().add_done_callback(lambda _, channel=channel: channel.cut())

    def _stop_ranks(self) -> None:
        self._nodes.kill_workers()
        while self._channels:
            self._channels.pop().close()
