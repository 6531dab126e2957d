"""The limits and access rules of a media download. Importing this does not import aiohttp."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Some Python releases count these as global. The second is Azure's host agent.
_NOT_PUBLIC = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


@dataclass(frozen=True, slots=True, kw_only=True)
class FetchPolicy:
    """The defaults are for URLs that the user trusts. The server restricts them."""

    timeout: float = 120  # seconds for the whole download, with its redirects and retries
    idle_timeout: float | None = 10  # seconds to connect, and between two reads
    retry_delays: Sequence[float] = ()  # seconds before each retry of a transient failure
    max_redirects: int = 10
    max_header_bytes: int = 2**16  # for each response header
    ok_statuses: Collection[int] = range(200, 300)
    # For a body over the size limit: True returns its start, and False raises.
    truncate: bool = True
    allowed_domains: Collection[str] = ()  # empty allows any host
    # None allows any address. Otherwise only public addresses and these networks are allowed, and
    # the proxy environment variables are ignored, because a proxy would choose the address itself.
    allowed_networks: Sequence[IPv4Network | IPv6Network] | None = None

    def allows_address(self, text: str) -> bool:
        """Whether a socket may connect to this IP address."""
        if self.allowed_networks is None:
            return True
        try:
            address = _unwrap_ipv4(ip_address(text.partition("%")[0]))
        except ValueError:  # such as 0x7f.1, which the operating system would accept
            return False
        if any(address in network for network in self.allowed_networks):
            return True
        if isinstance(address, IPv6Address):
            return address in _GLOBAL_UNICAST and address.is_global
        is_reserved = any(address in network for network in _NOT_PUBLIC)
        return address.is_global and not address.is_multicast and not is_reserved


def _unwrap_ipv4(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Returns the IPv4 address that a NAT64, IPv4-mapped or 6to4 address routes to."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
