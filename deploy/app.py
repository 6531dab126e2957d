"""The Ray Serve application: a gateway, and a deployment for each model."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import ray
from ray import serve
from ray.serve.config import BackpressureConfig

from foveate.cluster.autoscaler import scaling_limits
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.cluster.parallel.placement import wants_gpus
from foveate.cluster.ray_compat import HEAD_RESOURCE
from foveate.deploy.config import ServedModelConfig, ServerConfig, read_settings
from foveate.deploy.gateway.auth import ApiKeys
from foveate.deploy.gateway.ingress import GatewayIngress
from foveate.deploy.messages import GATEWAY
from foveate.deploy.replica.replica import ModelReplica
from foveate.workers.config.options import EngineOptions

logger = logging.getLogger(__name__)

_ROUTER = "foveate.deploy.gateway.replica_router:ImageAffinityRouter"
_SPARE_REQUESTS = 1024  # so that admission control, and not Serve, returns the 429
_START_ATTEMPTS = 3
_DEFAULT_PROMPT_PIXELS = 800_000_000  # 64 photos of 12 megapixels
# When Serve stops both, the gateway outlives the replicas, to send their clients an error.
_GATEWAY_EXTRA_SECONDS = 10


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """For `serve run` and KubeRay. `args` holds the settings, or `config`, the path of a file."""
    given = dict(args)
    from_file = read_settings(given.pop("config")) if "config" in given else {}
    return assemble(ServerConfig.parse(from_file | given))


def assemble(config: ServerConfig, env: ForwardedEnv | None = None) -> serve.Application:
    """`env` has the hub's variables, for replicas that do not inherit this process's."""
    shared: dict[str, Any] = {
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    models = {}
    for model, name in zip(config.models, deployment_names(config), strict=True):
        deployment = serve.deployment(ModelReplica).options(
            name=name,
            max_ongoing_requests=model.max_requests_per_replica,
            max_constructor_retry_count=_START_ATTEMPTS,
            health_check_period_s=1,
            graceful_shutdown_timeout_s=config.shutdown_timeout,
            request_router_config={"request_router_class": _ROUTER},
            **_scaling_options(model),
            **_resource_options(model),
            **shared,
        )
        is_seeded = (model.model_extra or {}).get("seed") is not None
        options = _with_pixel_limit(model.options)
        models[name] = deployment.bind(
            model.names[0], options, is_seeded, config.trust_request_mm_kwargs, env
        )
    gateway = serve.deployment(serve.ingress()(GatewayIngress)).options(
        name=GATEWAY,
        ray_actor_options=_gateway_actor_options(),
        max_ongoing_requests=sum(model.max_requests for model in config.models) + _SPARE_REQUESTS,
        max_queued_requests=_SPARE_REQUESTS,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=2),
        graceful_shutdown_timeout_s=config.shutdown_timeout + _GATEWAY_EXTRA_SECONDS,
        **shared,
    )
    without_keys = config.model_copy(update={"api_key": []})
    return cast(serve.Application, gateway.bind(without_keys, ApiKeys(config.api_key), models))


def deployment_names(config: ServerConfig) -> list[str]:
    """A distinct, valid deployment name for each model."""
    names = [GATEWAY]
    for model in config.models:
        name = re.sub(r"[^\w.-]+", "-", model.names[0]).strip("-.") or "model"
        names.append(f"{name}-{len(names)}" if name in names else name)
    return names[1:]


def uses_gpus(options: EngineOptions) -> bool:
    if options.gpu_share is not None:
        return True
    if options.device != "auto" or ray.is_initialized():
        return wants_gpus(options)
    import torch  # `serve run` builds the application before it connects

    if not torch.cuda.device_count():
        logger.warning("%s will run on CPUs. For a cluster's GPUs, set its device.", options.model)
    return torch.cuda.device_count() > 0


def _with_pixel_limit(options: EngineOptions) -> EngineOptions:
    default = max(_DEFAULT_PROMPT_PIXELS, options.max_image_pixels)
    return replace(options, max_prompt_pixels=options.max_prompt_pixels or default)


def _gateway_actor_options() -> dict[str, Any]:
    """On a worker, the gateway would keep the autoscaler from ever removing that node."""
    is_scaling = ray.is_initialized() and scaling_limits() is not None
    return {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001} if is_scaling else {}}


def _scaling_options(model: ServedModelConfig) -> dict[str, Any]:
    if model.autoscaling is None:
        return {"num_replicas": model.replicas or 1}
    # Serve averages over this window before the upscale or downscale delay starts.
    window = min(30, max(2, model.autoscaling.downscale_delay_s))
    defaults = {
        "target_ongoing_requests": max(1, min(32, model.options.max_num_seqs // 2)),
        "look_back_period_s": window,
        "metrics_interval_s": window / 4,
    }
    return {"autoscaling_config": defaults | model.autoscaling.model_dump(exclude_none=True)}


def _resource_options(model: ServedModelConfig) -> dict[str, Any]:
    actor = {"num_cpus": model.num_cpus, "resources": model.resources}
    if not uses_gpus(model.options):
        return {"ray_actor_options": actor}
    if model.options.tensor_parallel_size == 1:
        return {"ray_actor_options": actor | {"num_gpus": model.options.gpu_share or 1}}
    # The replica shares the first bundle, so it is on a node with a rank.
    per_rank = {"GPU": 1, **model.resources}
    bundles = [
        {"CPU": model.num_cpus, **per_rank},
        *[per_rank] * (model.options.tensor_parallel_size - 1),
    ]
    return {"ray_actor_options": actor, "placement_group_bundles": bundles}
