"""`foveate serve`"""

import functools
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from foveate.cli.flags import Values, with_option_flags
from foveate.deploy.settings import HttpSettings
from foveate.workers.config.options import DEFAULT_MODEL

_LIST_FLAGS = ("--api-key", "--served-model-name", "--allowed-media-domains", "--lora-modules")

_PROXY_MIDDLEWARE = "foveate.deploy.gateway.pacing.proxy_middleware"


class ServeCommand(TyperCommand):
    """After the models, a list flag takes all the words that follow it, as in vLLM."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for word in args:
            flag = expanded[-2] if len(expanded) > 2 else None
            if flag in _LIST_FLAGS and not word.startswith("-") and not args[0].startswith("-"):
                if flag == "--api-key" and ("/" in word or Path(word).exists()):
                    raise ValueError(
                        "Name all models before --api-key, and repeat it for each key."
                    )
                expanded.append(flag)
            expanded.append(word)
        return super().parse_args(ctx, expanded)


@with_option_flags
def serve(
    models: Annotated[
        list[str] | None, typer.Argument(help="Hub ids or folders.", show_default=DEFAULT_MODEL)
    ] = None,
    *,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of settings. Flags override it.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster, or `auto`. By default, this machine.")
    ] = None,
    http: Values,
    server: Values,
    replicas: Values,
    engine: Values,
    vllm: Values,
) -> None:
    """Serve models behind an OpenAI endpoint."""
    from foveate.cluster.embedded import reduce_background_load, shared_ray
    from foveate.cluster.ray_compat import SERVE_PROXY_CALLBACK_ENV
    from foveate.deploy.config import ServerConfig, read_settings

    settings = (read_settings(config) if config else {}) | server
    if origins := server.get("allowed_origins"):
        settings["allowed_origins"] = [one for given in origins for one in _parse_origins(given)]
    named = [*(models or ()), *filter(None, [vllm.pop("model", None)])]
    listed = settings.get("models") or []
    entries = [*(listed if isinstance(listed, list) else [listed]), *named] or [DEFAULT_MODEL]
    if "served_model_name" in replicas and len(entries) > 1:
        raise ValueError("--served-model-name is for one model: name several in a --config file.")
    vllm.pop("enable_prompt_tokens_details", None)  # always on
    overrides = _with_autoscaling(replicas) | engine | vllm
    settings["models"] = [_apply_overrides(entry, overrides) for entry in entries]
    HttpSettings(**http)  # checks the values
    http |= {name: str(Path(http[name]).absolute()) for name in http if name.startswith("ssl_")}
    parsed = ServerConfig.parse(settings)

    if shared_ray.would_embed(address):
        reduce_background_load()
        os.environ.setdefault(SERVE_PROXY_CALLBACK_ENV, _PROXY_MIDDLEWARE)
    from foveate.deploy.server import run_server

    run_server(parsed, http, address, functools.partial(print, flush=True))


def _parse_origins(given: str) -> list[str]:
    """One origin, or a JSON list as vLLM takes it."""
    try:
        return list(json.loads(given)) if given.startswith("[") else [given]
    except ValueError:
        raise ValueError(
            f"--allowed-origins {given} is not a JSON list: put single quotes around it."
        ) from None


def _with_autoscaling(given: Values) -> Values:
    """`--replicas 2` is a fixed number, and `--replicas 0:4` a range."""
    if (wanted := given.pop("replicas", None)) is None:
        return given
    minimum, is_range, maximum = wanted.partition(":")
    if is_range:
        return given | {
            "replicas": None,
            "autoscaling": {"min_replicas": minimum, "max_replicas": maximum},
        }
    return given | {"replicas": minimum, "autoscaling": None}


def _apply_overrides(entry: Any, overrides: Values) -> Any:
    entry = {"model": entry} if isinstance(entry, str) else entry
    return entry | overrides if isinstance(entry, dict) else entry
