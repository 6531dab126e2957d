"""What a decode step's control message costs: over our channel, over gloo, and as an actor call.

Each carries the step to a process that opens it and replies with a token for every request.
"""

import pickle
import statistics
import time
from array import array
from collections.abc import Callable
from functools import partial

import ray
import torch
from torch import distributed

from foveate.cluster.embedded import start_embedded_ray
from foveate.cluster.parallel import collectives
from foveate.cluster.parallel.channel import Address, Channel, listen
from foveate.models.parallel import TPGroup
from foveate.workers.executor import BlockUpdate, Chunk, Step, StepOutput
from foveate.workers.sampling.metadata import SamplerOutput

_HOST = "127.0.0.1"
_SECRET = b"benchmark"
_ROUNDS = 500
_CONTEXT = 1024
_BLOCK = 16


def decode_step(requests: int) -> Step:
    """As in a real step, a few of the requests get a new block."""
    indices = range(1, requests + 1)
    chunks = [Chunk([n], _CONTEXT, seq_index=n) for n in indices]
    updates = [BlockUpdate(n, 0, _CONTEXT // _BLOCK, array("i", [n])) for n in indices[::_BLOCK]]
    return Step(chunks, sampled_chunks=list(range(requests)), block_updates=updates)


def _send(value: object, peer: int) -> None:
    data = torch.frombuffer(bytearray(pickle.dumps(value, protocol=5)), dtype=torch.uint8)
    distributed.send(torch.tensor([len(data)]), peer)
    distributed.send(data, peer)


def _receive(peer: int) -> object:
    distributed.recv(size := torch.tensor([0]), peer)
    distributed.recv(data := torch.empty(int(size), dtype=torch.uint8), peer)
    return pickle.loads(data.numpy())


class Peer:
    def listen(self) -> Address:
        self._listener = listen(_HOST)
        return self._listener.getsockname()

    def connect(self, meeting: Address) -> None:
        self._channel = Channel.accept(self._listener, _SECRET)
        collectives.join(TPGroup(1, 2), _HOST, meeting, None, torch.device("cpu"))

    def reply(self, step: Step) -> StepOutput:
        return StepOutput(SamplerOutput([chunk.token_ids[0] for chunk in step.chunks]))

    def over_channel(self) -> None:
        for _ in range(_ROUNDS):
            self._channel.send(self.reply(self._channel.recv()))

    def over_gloo(self) -> None:
        for _ in range(_ROUNDS):
            _send(self.reply(_receive(0)), 0)


def _median_milliseconds(*actions: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        for action in actions:
            action()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def main() -> None:
    start_embedded_ray()
    peer = ray.remote(Peer).remote()
    rendezvous = collectives.Rendezvous(_HOST)
    address = ray.get(peer.listen.remote())
    peer.connect.remote(rendezvous.address)
    channel = Channel.connect(address, _SECRET)
    collectives.join(TPGroup(0, 2), _HOST, rendezvous.address, rendezvous, torch.device("cpu"))
    print(f"Milliseconds there and back, median of {_ROUNDS}, with {_CONTEXT} tokens a request.\n")
    print("| Requests | Bytes | Channel | gloo | Actor call |\n" + "|---" * 5 + "|")
    for requests in (1, 16, 256):
        step = decode_step(requests)
        peer.over_channel.remote()
        own = _median_milliseconds(partial(channel.send, step), channel.recv)
        peer.over_gloo.remote()
        gloo = _median_milliseconds(partial(_send, step, 1), partial(_receive, 1))
        call = _median_milliseconds(lambda step=step: ray.get(peer.reply.remote(step)))
        size = len(pickle.dumps(step, protocol=5))
        print(f"| {requests} | {size:,} | {own:.2f} | {gloo:.2f} | {call:.2f} |")
    ray.shutdown()


if __name__ == "__main__":
    main()
