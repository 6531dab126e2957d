"""The tensor-parallel executor: sends each step to the ranks, and restarts them after a failure."""

import contextlib
import logging
import pickle
import secrets
import time
from collections.abc import Iterable
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any, cast

from foveate.cluster.node.client import Interrupted, NodeClient, NodeLost
from foveate.cluster.node.resolution import resolve_for_ranks
from foveate.cluster.parallel.channel import Channel
from foveate.cluster.parallel.placement import Reservation
from foveate.cluster.parallel.rank import StepFailure
from foveate.cluster.parallel.worker_group import RankDied, WorkerGroup
from foveate.models.errors import ModelError
from foveate.workers.engine.builder import EngineBuilder, LoadedModel
from foveate.workers.executor import EngineStopped, RanksLost, StepOutput
from foveate.workers.loading import RankInfo
from foveate.workers.sampling.metadata import SamplingMetadata

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_NODE_LOSS_SECONDS = 120  # Ray takes a while to declare a node dead and move its bundles
_GRACE_SECONDS = 2  # for the other ranks to report, once one has failed
_DEATH_NOTICE_SECONDS = 3  # for Ray to report why a rank's process ended


class RayExecutor:
    def __init__(self, nodes: NodeClient, builder: EngineBuilder) -> None:
        """Every rank's files and config must match the builder's."""
        self._nodes = nodes
        self._builder = builder
        self._options = builder.options
        self.on_close = contextlib.ExitStack()  # closed after the ranks have stopped
        self._size = builder.options.tensor_parallel_size
        self._reservation = Reservation(nodes, builder.options, builder.files.weight_bytes)
        self._channels: list[Channel] = []
        self._serve_refs: list[Any] = []  # each rank's pending call of `serve`
        self._blocks: int | None = None
        self.loaded = self._start_with_retries(retry_on=RankDied)
        # Restarted ranks must allocate as many KV blocks, since the scheduler keeps its plan.
        self._blocks = min(rank.plan.blocks for rank in self.loaded)

    def launch(self, step: Any) -> None:
        steps = [step.for_rank(rank, self._size) for rank in range(self._size)]
        if all(rank_step is step for rank_step in steps):  # the usual case, which is pickled once
            self._call([pickle.dumps(("launch", step), protocol=5)] * self._size)
        else:
            self._call(pickle.dumps(("launch", rank_step), protocol=5) for rank_step in steps)

    def sample(self, metadata: SamplingMetadata) -> None:
        others = [pickle.dumps(("sample", SamplingMetadata()))] * (self._size - 1)
        self._call([pickle.dumps(("sample", metadata), protocol=5), *others])

    def collect(self) -> StepOutput:
        return cast(StepOutput, self._call([pickle.dumps(("collect",))] * self._size))

    def interrupt(self) -> None:
        self._nodes.interrupt()

    def close(self) -> None:
        self._stop_ranks()
        self.on_close.close()

    def _call(self, messages: Iterable[bytes]) -> Any:
        """Sends each rank a pickled call of its model runner, and returns rank 0's result."""
        if not self._channels:
            self._restart()
        replies = self._exchange(messages)
        failures = {rank: r for rank, r in replies.items() if isinstance(r, StepFailure)}
        if len(replies) == self._size and not failures:
            return replies[0]
        oom = next((failure.oom for failure in failures.values() if failure.oom), None)
        if self._are_ranks_in_sync(failures):
            logger.debug("%s", failures[0].trace)
            raise oom or RuntimeError(failures[0].message)
        cause = self._explain_failure(failures)
        self._stop_ranks()
        raise RanksLost(cause) from oom

    def _exchange(self, messages: Iterable[bytes]) -> dict[int, Any]:
        """Returns the replies by rank. After a failure, waits only briefly, as ranks may hang."""
        replies: dict[int, Any] = {}
        pending: dict[Any, int] = {channel: rank for rank, channel in enumerate(self._channels)}
        timeout = None
        with contextlib.suppress(OSError, EOFError):
            for channel, message in zip(self._channels, messages, strict=True):
                channel.send_bytes(message)
            while pending and (ready := wait(pending, timeout)):
                for rank in sorted(map(pending.pop, ready)):
                    replies[rank] = self._channels[rank].recv()
                    timeout = _GRACE_SECONDS if isinstance(replies[rank], StepFailure) else timeout
        return replies

    def _are_ranks_in_sync(self, failures: dict[int, StepFailure]) -> bool:
        """Whether all ranks failed alike, so that their collectives still match and they can go on.

        On a GPU, an error may have corrupted the device, or have come at different layers.
        """
        return (
            len(failures) == self._size
            and len({failure.message for failure in failures.values()}) == 1
            and self.worker_group.ranks[0].device_type == "cpu"
        )

    def _explain_failure(self, failures: dict[int, StepFailure]) -> str:
        if not self._nodes.connected:
            return "Ray has shut down."
        # When one rank dies, the others fail with connection errors.
        timeout = 1 if failures else _DEATH_NOTICE_SECONDS
        if cause := self.worker_group.find_dead_rank(self._serve_refs, timeout):
            return cause
        if not failures:
            return "The connection to a rank broke."
        rank, failure = next(iter(failures.items()))  # the first to arrive
        logger.debug("%s", failure.trace)
        return f"A step failed in {self.worker_group.names[rank]}, with {failure.message}."

    def _restart(self) -> None:
        if not self._nodes.connected:
            raise EngineStopped("Its Ray cluster has shut down: make a new engine.")
        try:
            self._start_with_retries(retry_on=ModelError)
        except (ModelError, Interrupted) as error:
            raise EngineStopped(f"Its ranks could not be rebuilt. {error}") from None

    def _start_with_retries(self, retry_on: type[ModelError]) -> list[LoadedModel]:
        attempts = 0
        deadline = time.monotonic() + _NODE_LOSS_SECONDS
        while True:
            try:
                return self._start_ranks()
            except ModelError as error:
                self._stop_ranks()
                # On a restart, a lost node does not count as an attempt until the deadline.
                is_lost_on_restart = isinstance(error, NodeLost) and bool(self._serve_refs)
                if not is_lost_on_restart or time.monotonic() >= deadline:
                    attempts += 1
                if attempts >= _ATTEMPTS or not isinstance(error, (NodeLost, retry_on)):
                    raise
                logger.warning("%s Starting the ranks again.", error)
                self._nodes.sleep(1)

    def _start_ranks(self) -> list[LoadedModel]:
        placements = self._reservation.placements()
        rank_nodes = [placement.node for placement in placements]
        self._nodes.release(keep=[self._nodes.local_node, *rank_nodes])
        files = resolve_for_ranks(
            self._nodes, rank_nodes, self._options.file_request, self._builder.files
        )
        modules = {node: files[node].modules for node in files}
        self.worker_group = WorkerGroup(
            self._nodes, placements, modules, replace(self._options, hf_token=None)
        )
        arguments = [
            (files[node], RankInfo(local_ranks=rank_nodes.count(node), blocks=self._blocks))
            for node in rank_nodes
        ]
        loaded: list[LoadedModel] = self.worker_group.call_each("load the model", "load", arguments)
        for name, rank in zip(self.worker_group.names, loaded, strict=True):
            if rank.config != self._builder.config_summary:
                raise ModelError(
                    f"The model's config comes out differently for {name} than for the engine: "
                    "give all nodes the same packages, or leave out trust_remote_code."
                )
            if rank.dtype != loaded[0].dtype:
                raise ModelError(
                    f"The GPU of {name} prefers another type than rank 0's: set dtype."
                )
        self._connect(self.worker_group)
        return loaded

    def _connect(self, group: WorkerGroup) -> None:
        secret = secrets.token_bytes(32)
        self._serve_refs = group.submit("serve", [(secret,)] * self._size)
        for name, rank, serve_ref in zip(group.names, group.ranks, self._serve_refs, strict=True):
            try:
                channel = Channel.connect(rank.channel_address, secret)
            except OSError as error:
                raise RankDied(
                    f"Cannot connect to {name} at port {rank.channel_address[1]} ({error}): let "
                    "the nodes reach each other on all TCP ports."
                ) from None
            self._channels.append(channel)
            # A machine that loses power closes no connection, but Ray notices.
            serve_ref.future().add_done_callback(lambda _, channel=channel: channel.interrupt())

    def _stop_ranks(self) -> None:
        self._nodes.kill_workers()
        while self._channels:
            self._channels.pop().close()
