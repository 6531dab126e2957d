"""`foveate serve`: starts the application, watches it, and ends it without cutting an answer."""

import contextlib
import logging
import math
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from foveate.cluster.embedded import shared_ray
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.deploy.app import assemble, deployment_names
from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.auth import ApiKeys
from foveate.deploy.gateway.deployment_states import DeploymentState, read_states
from foveate.deploy.local import check_gpus, fitted_to_this_machine, with_absolute_paths
from foveate.deploy.messages import GATEWAY
from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)

APPLICATION = "foveate"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_STARTING_POLL_SECONDS = 0.25
_RUNNING_POLL_SECONDS = 5


def run_server(
    config: ServerConfig, http: Mapping[str, Any], address: str | None, say: Callable[[str], None]
) -> None:
    """`http` holds Serve's `HTTPOptions`. Returns after SIGTERM or Ctrl-C."""
    if not ApiKeys(config.api_key).required and http["host"] not in _LOOPBACK:
        logger.warning("Anyone who can reach %s can use the models: set --api-key.", http["host"])
    config, resources = with_absolute_paths(config), {}
    if is_embedded := shared_ray.would_embed(address):
        _check_listening(http)
        config = fitted_to_this_machine(config)
        cpus = sum(model.num_cpus * model.max_replicas for model in config.models)
        resources = {"num_cpus": max(1, math.ceil(cpus))}
    with shared_ray.use(address, show_logs=True, **resources), _stop_signal() as stop:
        if is_embedded:
            check_gpus(config)
        with _deployed(config, http, is_embedded):
            _watch(config, _url(http), stop, say)
            _drain(config.shutdown_timeout, stop, say)


def _url(http: Mapping[str, Any]) -> str:
    host = f"[{http['host']}]" if ":" in http["host"] else http["host"]
    return f"{'https' if http.get('ssl_certfile') else 'http'}://{host}:{http['port']}"


def _check_listening(http: Mapping[str, Any]) -> None:
    """Serve would take a while to fail, and bury the cause."""
    try:
        family = socket.AF_INET6 if ":" in http["host"] else socket.AF_INET
        socket.create_server((http["host"], http["port"]), family=family).close()
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {_url(http)} ({error.strerror}): choose another --host or --port."
        ) from None
    if certificate := http.get("ssl_certfile"):
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, http["ssl_keyfile"], password="")
        except OSError as error:
            raise ValueError(f"Cannot use --ssl-certfile with --ssl-keyfile ({error}).") from None


@contextlib.contextmanager
def _stop_signal() -> Iterator[threading.Event]:
    """Enter it after Ray has started, which sets a handler of its own."""
    stop = threading.Event()
    earlier = {n: signal.signal(n, lambda *_: stop.set()) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _deployed(config: ServerConfig, http: Mapping[str, Any], is_embedded: bool) -> Iterator[None]:
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    running = serve.context._get_global_client(raise_if_no_controller_running=False)
    if running is None:
        quiet = {"log_level": "CRITICAL" if is_embedded else "INFO", "enable_access_log": False}
        serve.start(http_options=dict(http), logging_config=quiet)
    else:
        _check_sharing(running.http_config, http)
    target = serve.RunTarget(assemble(config, ForwardedEnv.capture({})), APPLICATION)
    try:
        serve.run_many([target], wait_for_applications_running=False)
        yield
    finally:
        if not is_embedded:  # an embedded Ray takes it all along
            serve.delete(APPLICATION)
            if running is None and not serve.status().applications:
                serve.shutdown()


def _check_sharing(current: Any, http: Mapping[str, Any]) -> None:
    """A cluster has one Serve, which keeps the HTTP options that it started with."""
    for name, wanted in http.items():
        if (own := getattr(current, name)) != wanted:
            raise ValueError(
                f"Ray Serve already runs on this cluster with {name}={own!r}: give the same "
                f"--{name.replace('_', '-')}, or end it with `serve shutdown`."
            )
    if APPLICATION in serve.status().applications:
        logger.warning("This replaces the application %r on the cluster.", APPLICATION)


def _watch(
    config: ServerConfig, url: str, stop: threading.Event, say: Callable[[str], None]
) -> None:
    names = dict(zip(deployment_names(config), (m.names[0] for m in config.models), strict=True))
    told: dict[str, tuple[str, str]] = {}
    is_announced = False
    while not stop.wait(_RUNNING_POLL_SECONDS if is_announced else _STARTING_POLL_SECONDS):
        known = read_states(APPLICATION)
        gateway, states = (
            known.get(GATEWAY, DeploymentState()),
            {n: known.get(n, DeploymentState()) for n in names},
        )
        if gateway.name == "failed":
            raise ModelError(f"The server could not start. {gateway.cause}")
        if not is_announced and all(state.name == "failed" for state in states.values()):
            raise ModelError(" ".join(f"{names[n]}: {own.cause}" for n, own in states.items()))
        for deployment, state in states.items():
            if told.get(deployment) != (told_now := (state.name, state.cause)):
                told[deployment] = told_now
                say(f"{names[deployment]}: {state.name}. {state.cause}".strip())
        is_settled = all(state.name != "starting" for state in states.values())
        if not is_announced and is_settled and gateway.name == "ready":
            is_announced = True
            say(f"Serving at {url}/v1, with a playground at {url}/")


def _drain(seconds: float, again: threading.Event, say: Callable[[str], None]) -> None:
    again.clear()
    if read_states(APPLICATION).get(GATEWAY, DeploymentState()).name != "ready":
        return
    gateways = serve.get_deployment_handle(GATEWAY, APPLICATION)
    deadline, has_said = time.monotonic() + seconds, False
    with contextlib.suppress(RayError, RayServeException, TimeoutError):
        while unfinished := sum(gateways.broadcast("drain").results(timeout_s=10)):
            if not has_said:
                say(f"Finishing {unfinished} requests. Press Ctrl-C to stop at once.")
                has_said = True
            if again.wait(0.2) or time.monotonic() > deadline:
                logger.warning("%d requests are cut off.", unfinished)
                return
    if has_said:
        again.wait(1)  # for the last bytes to pass through Serve's proxy
