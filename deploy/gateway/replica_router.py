"""Sends requests about one image to one replica, which has its tiles and KV, unless it is busy."""

import hashlib
import zlib
from collections.abc import Sequence

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

_SLACK = 4  # requests that a replica may always have over the least loaded one
_SAMPLED = 2**18  # of an image's bytes, which are enough to tell it from others


def affinity_key(source: str | bytes) -> str:
    end = source[-_SAMPLED:]
    return f"{len(source)}-{zlib.crc32(end.encode() if isinstance(end, str) else end)}"


def choose(key: str, loads: dict[str, int]) -> str:
    """Each key has its own order of replicas, which a new or lost replica hardly changes."""
    least = min(loads.values())
    free = (name for name, load in loads.items() if load - least < max(_SLACK, least // 4))
    return max(free, key=lambda name: hashlib.sha256(f"{key}:{name}".encode()).digest())


class ImageAffinityRouter(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: Sequence[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Serve tries the lists in turn, and takes the least loaded replica of one with room."""
        everyone = list(candidate_replicas)
        if pending_request is None:
            return [everyone]
        pending_request.routing_context.should_backoff = True
        if not (key := pending_request.metadata.session_id) or len(everyone) < 2:
            return [everyone]
        by_name = {replica.replica_id.unique_id: replica for replica in everyone}
        lengths = self.replica_queue_len_cache
        loads = {name: lengths.get(own.replica_id) or 0 for name, own in by_name.items()}
        return [[by_name[choose(key, loads)]], everyone]
