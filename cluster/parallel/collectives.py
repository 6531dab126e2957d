"""Joins ranks through torch.distributed: NCCL on GPUs, gloo on CPUs."""

import ipaddress
import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import ray
import torch
from torch import Tensor, distributed
from torch.nn import functional

from foveate.cluster.parallel.channel import Address, listen
from foveate.models.parallel import TPGroup, even_part

StoreAddress = Address | str  # or the path of a file

# The engine learns of a dead rank at once. This ends the wait for one that hangs.
_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class DistributedTPGroup(TPGroup):
    """Over the default process group, which a rank's process has to itself."""

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        distributed.all_reduce(x)
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        shares = (even_part(total, self.size, rank) for rank in range(self.size))
        widths = [own.stop - own.start for own in shares]
        padded = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        if self.rank:
            distributed.gather(padded, dst=0)
            return None
        parts = [torch.empty_like(padded) for _ in widths]
        distributed.gather(padded, parts, dst=0)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


class Rendezvous:
    """Rank 0's meeting point: a free port of the node's own address and no other, or a file."""

    def __init__(self, host: str) -> None:
        self.socket: socket.socket | None = None
        self.address: StoreAddress
        if host in ("127.0.0.1", "::1"):
            # All ranks are on this machine, and torch's TCP store would ask DNS for their names.
            context = ray.get_runtime_context()
            folder = Path(context.get_temp_dir(), context.get_session_name())
            self.address = str(Path(folder, f"foveate-ranks-{uuid.uuid4().hex}"))
        else:
            self.socket = listen(host)
            self.address = (host, self.socket.getsockname()[1])


def join(
    tp_group: TPGroup,
    host: str,
    meeting: StoreAddress,
    own: Rendezvous | None,
    device: torch.device,
) -> DistributedTPGroup:
    # Left alone, both go by the host's name, which in a container often means loopback.
    if interface := interface_of(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend, store = "nccl" if device.type == "cuda" else "gloo", _store(tp_group, meeting, own)
    distributed.init_process_group(
        backend, store=store, rank=tp_group.rank, world_size=tp_group.size, timeout=_TIMEOUT
    )
    return DistributedTPGroup(tp_group.rank, tp_group.size)


def _store(tp_group: TPGroup, meeting: StoreAddress, own: Rendezvous | None) -> distributed.Store:
    if isinstance(meeting, str):
        return distributed.FileStore(meeting, tp_group.size)
    return distributed.TCPStore(
        *meeting,
        world_size=tp_group.size,
        is_master=own is not None,
        timeout=_TIMEOUT,
        master_listen_fd=own.socket.detach() if own and own.socket else None,
    )


def interface_of(host: str) -> str | None:
    """The network interface that has this address. Loopback has all of its range."""
    try:
        wanted = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    except (OSError, ValueError):
        return None
    for name, addresses in psutil.net_if_addrs().items():
        for entry in addresses:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                own = ipaddress.ip_address(entry.address.partition("%")[0])
                if own == wanted or (own.is_loopback and wanted.is_loopback):
                    return name
    return None
