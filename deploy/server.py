"""`foveate serve`: deploys the application, reports its state, and drains it on shutdown."""

import contextlib
import logging
import math
import os
import signal
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from foveate.cluster.embedded import check_embedded_gpus, shared_ray
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.cluster.parallel.channel import listen
from foveate.cluster.ray_compat import SERVE_CONTROLLER_ENV, SERVE_WORKER_ENV, serve_http_options
from foveate.cluster.ray_utils import error_message
from foveate.deploy.app import assemble, deployment_names
from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.auth import ApiKeys
from foveate.deploy.gateway.deployment_states import DeploymentState, read_states
from foveate.deploy.local import fitted_to_this_machine, gpus_needed, with_absolute_paths
from foveate.deploy.messages import GATEWAY
from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)

APPLICATION = "foveate"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_STARTING_POLL_SECONDS = 0.25
_RUNNING_POLL_SECONDS = 5
_GATEWAY_REPLY_SECONDS = 10


def run_server(
    config: ServerConfig, http: Mapping[str, Any], address: str | None, echo: Callable[[str], None]
) -> None:
    """`http` holds Serve's `HTTPOptions`. Returns after SIGTERM or Ctrl-C."""
    if not ApiKeys(config.api_key).required and http["host"] not in _LOOPBACK:
        logger.warning("Anyone who can reach %s can use the models: set --api-key.", http["host"])
    config = with_absolute_paths(config)
    if is_embedded := shared_ray.would_embed(address):
        _check_can_listen(http)
        config = fitted_to_this_machine(config)
        for name, value in SERVE_WORKER_ENV.items():
            os.environ.setdefault(name, value)
    cpus = max(1, math.ceil(sum(model.num_cpus * model.max_replicas for model in config.models)))
    with shared_ray.use(address, show_logs=True, num_cpus=cpus), _stop_signal() as stop:
        if is_embedded:
            check_embedded_gpus(gpus_needed(config))
        with _explain_serve_errors(), _deployed(config, http, is_embedded):
            _watch(config, _url(http), stop, echo)
            _drain(config.shutdown_timeout, stop, echo)


def _url(http: Mapping[str, Any]) -> str:
    host = f"[{http['host']}]" if ":" in http["host"] else http["host"]
    return f"{'https' if http.get('ssl_certfile') else 'http'}://{host}:{http['port']}"


def _check_can_listen(http: Mapping[str, Any]) -> None:
    """Checks the port and the certificate. Serve would fail slowly, and hide the cause."""
    try:
        listen(http["host"], http["port"]).close()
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
    """Sets the event on SIGINT or SIGTERM. Enter after `ray.init`, which installs a handler."""
    stop = threading.Event()
    previous = {
        number: signal.signal(number, lambda *_: stop.set())
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _deployed(config: ServerConfig, http: Mapping[str, Any], is_embedded: bool) -> Iterator[None]:
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    running_options = serve_http_options()
    if running_options is not None:
        _check_existing_serve(running_options, http)
    target = serve.RunTarget(assemble(config, ForwardedEnv.capture({})), APPLICATION)
    if running_options is None:
        _start_serve(http, is_embedded)
    try:
        serve.run_many([target], wait_for_applications_running=False)
        yield
    finally:
        if not is_embedded:  # an embedded Ray's shutdown removes everything
            serve.delete(APPLICATION)
            if running_options is None and not serve.status().applications:
                serve.shutdown()


def _start_serve(http: Mapping[str, Any], is_embedded: bool) -> None:
    quiet = {"log_level": "CRITICAL" if is_embedded else "INFO", "enable_access_log": False}
    variables = {name: os.environ.get(name, value) for name, value in SERVE_CONTROLLER_ENV.items()}
    try:
        serve.start(
            http_options=dict(http),
            logging_config=quiet,
            controller_options={"runtime_env": {"env_vars": variables}},
        )
    except (RayError, TimeoutError) as error:
        if not is_embedded:  # or the next start would find a Serve instance without a proxy
            with contextlib.suppress(RayError):
                serve.shutdown()
        raise ModelError(
            f"Ray Serve could not start at {_url(http)}: {error_message(error).rstrip('.')}. Check "
            "that the port is free, and that the machine is not overloaded or short of memory."
        ) from error


@contextlib.contextmanager
def _explain_serve_errors() -> Iterator[None]:
    try:
        yield
    except (RayError, RayServeException) as error:
        raise ModelError(
            f"Ray Serve stopped responding: {error_message(error).rstrip('.')}. Check that the "
            "machine is not overloaded or short of memory, and start the server again."
        ) from error


def _check_existing_serve(current: Any, http: Mapping[str, Any]) -> None:
    """A cluster has one Serve instance, which keeps the HTTP options that it started with."""
    for name, wanted in http.items():
        if (value := getattr(current, name)) != wanted:
            raise ValueError(
                f"Ray Serve already runs on this cluster with {name}={value!r}: give the same "
                f"--{name.replace('_', '-')}, or end it with `serve shutdown`."
            )
    if APPLICATION in serve.status().applications:
        logger.warning("This replaces the application %r on the cluster.", APPLICATION)


def _watch(
    config: ServerConfig, url: str, stop: threading.Event, echo: Callable[[str], None]
) -> None:
    """Prints each change of a model's state, until `stop` is set."""
    models = dict(zip(deployment_names(config), config.models, strict=True))
    printed: dict[str, str] = {}
    is_announced = False
    while not stop.wait(_RUNNING_POLL_SECONDS if is_announced else _STARTING_POLL_SECONDS):
        by_deployment = read_states(APPLICATION)
        gateway = by_deployment.get(GATEWAY, DeploymentState())
        states = {
            model.names[0]: by_deployment.get(deployment, DeploymentState())
            for deployment, model in models.items()
        }
        if gateway.name == "failed":
            raise ModelError(f"The server could not start. {gateway.cause}")
        if not is_announced and all(state.name == "failed" for state in states.values()):
            raise ModelError(" ".join(f"{name}: {state.cause}" for name, state in states.items()))
        for name, state in states.items():
            if (line := f"{name}: {state.name}. {state.cause}".strip()) != printed.get(name):
                printed[name] = line
                echo(line)
        is_starting = any(state.name == "starting" for state in states.values())
        if not is_announced and not is_starting and gateway.name == "ready":
            is_announced = True
            echo(f"Serving at {url}/v1, with a playground at {url}/")


def _drain(seconds: float, stop: threading.Event, echo: Callable[[str], None]) -> None:
    """Waits for unfinished requests, until the timeout or a second signal cuts them off."""
    stop.clear()
    if read_states(APPLICATION).get(GATEWAY, DeploymentState()).name != "ready":
        return
    gateways = serve.get_deployment_handle(GATEWAY, APPLICATION)
    deadline = time.monotonic() + seconds
    is_announced = False
    while (unfinished := _call_gateways(gateways, "drain")) != 0:
        if unfinished and not is_announced:
            echo(f"Finishing {unfinished} requests. Press Ctrl-C to stop at once.")
            is_announced = True
        if stop.wait(0.2) or time.monotonic() > deadline:
            logger.warning("%s requests are cut off.", unfinished or "Any unfinished")
            _call_gateways(gateways, "cut_off")
            _call_gateways(gateways, "drain")  # returns once the gateways have sent the errors
            break
    if is_announced:
        time.sleep(1)  # lets the last bytes pass through Serve's proxy


def _call_gateways(gateways: DeploymentHandle[Any], method: str) -> int | None:
    """Returns the sum of the replies: 0 if the gateways are gone, and None if they are slow."""
    try:
        replies = gateways.broadcast(method).results(timeout_s=_GATEWAY_REPLY_SECONDS)
    except TimeoutError:
        return None
    except (RayError, RayServeException):
        return 0
    return sum(filter(None, replies))
