"""The ranks' torch.distributed process group: NCCL on GPUs, gloo on CPUs."""

import ipaddress
import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from torch import Tensor, distributed
from torch.nn import functional

from foveate.cluster.parallel.channel import Address, listen
from foveate.models.parallel import TPGroup, even_part, length

StoreAddress = Address | str  # of a TCPStore, or the path of a FileStore

# The engine detects a dead rank at once. This timeout is for a rank that hangs.
_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class DistributedTPGroup(TPGroup):
    """Uses the default process group, since nothing else runs in a rank's process."""

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        distributed.all_reduce(x)
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        widths = [length(even_part(total, self.size, rank)) for rank in range(self.size)]
        padded = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        if self.rank:
            distributed.gather(padded, dst=0)
            return None
        parts = [torch.empty_like(padded) for _ in widths]
        distributed.gather(padded, parts, dst=0)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


class Rendezvous:
    """Where rank 0's store will be: a free port on the node's address only, or a file."""

    def __init__(self, host: str) -> None:
        self.socket: socket.socket | None = None
        if host in ("127.0.0.1", "::1"):
            # All ranks are on this machine, and torch's TCP store would look up their names in DNS.
            import ray  # only here, so that `join` works without it

            context = ray.get_runtime_context()
            name = f"foveate-ranks-{uuid.uuid4().hex}"
            self.address: StoreAddress = str(
                Path(context.get_temp_dir(), context.get_session_name(), name)
            )
        else:
            self.socket = listen(host)
            self.address = (host, self.socket.getsockname()[1])


def join(
    tp_group: TPGroup,
    host: str,
    address: StoreAddress,
    rendezvous: Rendezvous | None,
    device: torch.device,
) -> DistributedTPGroup:
    """Initializes and connects the process group. Only rank 0 of a TCPStore has a `rendezvous`."""
    # By default both backends resolve the hostname, which in a container often gives loopback.
    if interface := interface_of(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=_store(tp_group, address, rendezvous),
        rank=tp_group.rank,
        world_size=tp_group.size,
        timeout=_TIMEOUT,
    )
    joined = DistributedTPGroup(tp_group.rank, tp_group.size)
    # NCCL takes its buffers at the first collective of each kind, so before memory is measured.
    ones = torch.ones(1, 1, device=device)
    joined.gather_columns(joined.all_reduce(ones), joined.size)
    ones.item()  # waits for them
    return joined


def _store(
    tp_group: TPGroup, address: StoreAddress, rendezvous: Rendezvous | None
) -> distributed.Store:
    if isinstance(address, str):
        return distributed.FileStore(address, tp_group.size)
    return distributed.TCPStore(
        *address,
        world_size=tp_group.size,
        is_master=rendezvous is not None,
        timeout=_TIMEOUT,
        master_listen_fd=rendezvous.socket.detach() if rendezvous and rendezvous.socket else None,
    )


def interface_of(host: str) -> str | None:
    """The network interface that has this address. Any loopback address gives loopback."""
    try:
        wanted = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    except (OSError, ValueError):
        return None
    for name, addresses in psutil.net_if_addrs().items():
        for entry in addresses:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                ip = ipaddress.ip_address(entry.address.partition("%")[0])
                if ip == wanted or (ip.is_loopback and wanted.is_loopback):
                    return name
    return None
