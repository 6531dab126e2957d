"""Aborts the requests of a gateway that has died, since nobody is left to cancel them."""

import asyncio
import contextlib
from collections.abc import Callable, Collection

from ray import serve
from ray.util import list_named_actors

from foveate.deploy.messages import RequestId

_POLL_SECONDS = 2


async def abort_orphans_forever(
    unfinished: Collection[RequestId], abort: Callable[[RequestId], None]
) -> None:
    """Asks Ray which actors live. A gateway that is only slow, or is draining, keeps its work."""
    own_id = serve.get_replica_context().replica_id.unique_id
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if not (requests := list(unfinished)):
            continue
        with contextlib.suppress(Exception):  # the cluster's head may be restarting
            names = str(await asyncio.to_thread(list_named_actors, all_namespaces=True))
            # Serve names an actor after its replica's id. If that changes, nothing is aborted.
            if own_id in names:
                dead = {one.gateway for one in requests if one.gateway not in names}
                for request_id in requests:
                    if request_id.gateway in dead:
                        abort(request_id)
