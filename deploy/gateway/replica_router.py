"""Routes requests for the same image to the replica that has it cached, unless that is busy."""

import hashlib
import zlib
from collections.abc import Sequence

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from foveate.cluster.ray_compat import enable_routing_backoff

_LOAD_SLACK = 4  # a replica with fewer extra requests than this is never considered busy
_HASHED_BYTES = 2**18  # enough to tell one image from another


def affinity_key(source: str | bytes) -> str:
    end = source[-_HASHED_BYTES:]
    return f"{len(source)}-{zlib.crc32(end.encode() if isinstance(end, str) else end)}"


def choose(key: str, loads: dict[str, int]) -> str:
    """Rendezvous hashing over the replicas that are not busy, so scaling moves few keys."""
    least = min(loads.values())
    free = (name for name, load in loads.items() if load - least < max(_LOAD_SLACK, least // 4))
    return max(free, key=lambda name: hashlib.sha256(f"{key}:{name}".encode()).digest())


class ImageAffinityRouter(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: Sequence[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Serve tries the lists in turn, and takes the least loaded replica that has room."""
        replicas = list(candidate_replicas)
        if pending_request is None:
            return [replicas]
        enable_routing_backoff(pending_request)
        if not (key := pending_request.args[0].affinity_key) or len(replicas) < 2:
            return [replicas]
        by_id = {replica.replica_id.unique_id: replica for replica in replicas}
        loads = {
            unique_id: self.replica_queue_len_cache.get(replica.replica_id) or 0
            for unique_id, replica in by_id.items()
        }
        return [[by_id[choose(key, loads)]], replicas]
