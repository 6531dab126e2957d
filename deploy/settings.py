"""The server's settings that have flags. `config.py` reads them from a file or from flags.

The command line imports this module at its start, so it does not import pydantic, which is slow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network

from foveate.workers.config.declaration import check_options, option
from foveate.workers.config.options import GIB


def _check_hosts(name: str, hosts: list[str]) -> list[str]:
    for host in hosts:
        if "/" in host or "*" in host or host.count(":") == 1:
            raise ValueError(f"Write {host!r} as a bare host, such as images.example.com.")
    return hosts


@dataclass(kw_only=True)
class HttpSettings:
    """Ray Serve's `HTTPOptions`. These are flags only, and not keys of the config file."""

    host: str = option("127.0.0.1", "The address to listen on.", flag_has_default=True)
    port: int = option(8000, "The port to listen on.", min=1, max=65535, flag_has_default=True)
    root_path: str | None = option(None, "The prefix under which a proxy shows this server.")
    ssl_keyfile: str | None = option(None, "The private key, for HTTPS.")
    ssl_certfile: str | None = option(None, "The certificate, for HTTPS.")

    def __post_init__(self) -> None:
        check_options(self)
        if (self.ssl_keyfile is None) != (self.ssl_certfile is None):
            raise ValueError("Give both --ssl-keyfile and --ssl-certfile, or neither.")


@dataclass(kw_only=True)
class ServerSettings:
    """Top-level keys of the config file."""

    api_key: Sequence[str] = option(
        (), "Require this key. May be repeated. FOVEATE_API_KEY is safer.", secret=True
    )
    allowed_origins: Sequence[str] = option(
        (), "A site whose pages may call the API. May be repeated."
    )
    allowed_media_domains: Sequence[str] = option(
        (), "Fetch images only from here. May be repeated.", check=_check_hosts
    )
    allowed_media_networks: Sequence[IPv4Network | IPv6Network] = option(
        (), "A private network, as 10.0.0.0/8, to fetch from."
    )
    trust_request_chat_template: bool = option(False, "Let requests bring a chat template.")
    trust_request_mm_kwargs: bool = option(
        False, "Pass mm_processor_kwargs to a model's own processor."
    )

    max_request_bytes: int = option(
        GIB // 8, "The largest body, and the most that a request may download.", min=1
    )
    max_queued_bytes: int = option(
        GIB, "The most bytes in a model's unfinished requests. More get a 429.", min=1
    )
    max_n: int = option(128, "The most answers to one request.", min=1, max=1024)
    media_timeout: float = option(10, "Seconds to fetch an image.", min=0, min_open=True)
    start_timeout: float = option(
        600, "Seconds that a request waits for a model with no replica.", min=0, min_open=True
    )
    shutdown_timeout: float = option(
        120, "Seconds for running answers to finish, after SIGTERM.", min=0
    )


@dataclass(kw_only=True)
class ReplicaSettings:
    """Keys of an entry in the config file's `models`, beside the engine options."""

    served_model_name: Sequence[str] = option((), "The model's name in requests. May be repeated.")
    replicas: int | None = option(
        None,
        "Copies of each model, or a range such as 0:4.",
        min=1,
        aliases=("--data-parallel-size", "-dp"),
        flag_type=str,  # `foveate serve` turns a range into `autoscaling`
    )
    num_cpus: float = option(1, "CPUs that each replica reserves on a cluster.", min=0)
    max_num_queued_reqs: int | None = option(
        None, "The most unfinished requests of a model. More get a 429.", min=1
    )
