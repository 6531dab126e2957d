"""Describes Foveate's public surface as plain data, for a release's record and for the tests.

A description maps each name to its facts. Do not remove or reword a name or a probe here: the
records of earlier releases use them.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import logging
import os
import pkgutil
import re
import runpy
import sys
from unittest import mock

import pyarrow as pa
import pydantic
import typer
from prometheus_client.parser import text_string_to_metric_families
from ray import serve

import foveate
from foveate.cli import app
from foveate.deploy.config import ServerConfig, read_settings
from foveate.workers.config.options import EngineOptions
from tests.support.clusters import wait_until
from tests.support.pictures import encoded, picture
from tests.support.server import KEY, Endpoint, about, free_port

IMPORT_PATHS = ["foveate:build_app"]
KEY_VARIABLES = {"FOVEATE_API_KEY": KEY, "VLLM_API_KEY": "sk-another-key"}
SPECIAL_METHODS = ["__call__", "__enter__", "__exit__", "__iter__", "__aiter__"]
FLAG_VALUES = ["2", "0.5", "text"]
SERVED_NAME = "org/tiny"

# Fields that are accepted and have no effect. The OpenAPI schema does not list them.
IGNORED_IN_ANY_REQUEST = {
    "user": "someone",
    "safety_identifier": "someone",
    "metadata": {"team": "a"},
    "prompt_logprobs": None,
    "best_of": 1,
    "priority": 0,
    "spaces_between_special_tokens": True,
    "use_beam_search": False,
}
IGNORED_IN_CHAT = {
    "tools": [],
    "functions": [],
    "documents": [],
    "tool_choice": "auto",
    "function_call": "none",
    "store": False,
    "echo": False,
    "add_special_tokens": False,
    "prompt_cache_retention": "in_memory",
    "prompt_cache_options": "in_memory",
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "reasoning_effort": "none",
    "service_tier": "auto",
    "verbosity": "medium",
}
IGNORED_IN_COMPLETION = {"suffix": "", "add_special_tokens": True}
IGNORED_IN_TOKENIZE = {"tools": [], "return_token_strs": False}
IGNORED_IN_MESSAGE = {"name": "someone", "tool_calls": [], "annotations": []}
IGNORED_IN_PART = {"cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": True}


def incompatibilities(recorded, current, place=""):
    """Lists what is gone or has changed. Additions are compatible, unless they are required."""
    found = []
    for name, old in recorded.items():
        here = f"{place}{name}"
        if name not in current:
            found.append(f"{here} is gone")
            continue
        new = current[name]
        if name != "default" and isinstance(old, dict) and isinstance(new, dict):
            found += incompatibilities(old, new, f"{here}: ")
        elif not _is_compatible(name, old, new):
            found.append(f"{here} was {old!r} and is now {new!r}")
    return found


def _is_compatible(fact, old, new):
    if fact == "requires":
        return set(new) <= set(old)
    if fact in ("accepts", "bases", "labels", "spellings"):
        return all(item in new for item in old)
    return old == new


def run_command(*arguments):
    """Runs `python -m foveate` in this process. Returns the exit status and the printed text."""
    printed = io.StringIO()
    status = 0
    with (
        mock.patch.object(sys, "argv", ["foveate", *map(str, arguments)]),
        mock.patch.dict(os.environ),
        # The command adds a log handler, which must not outlive it.
        mock.patch.object(logging.getLogger("foveate"), "handlers", []),
        contextlib.redirect_stdout(printed),
    ):
        try:
            runpy.run_module("foveate", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    if isinstance(status, str):  # Python would print this, and exit with 1
        return 1, printed.getvalue() + status
    return status, printed.getvalue()


def python_api():
    found = {}
    for name in foveate.__all__:
        value = getattr(foveate, name)
        if inspect.isclass(value):
            found |= _class(f"foveate.{name}", value)
        elif callable(value):
            found |= _signature(f"foveate.{name}", value)
        else:
            found[f"foveate.{name}"] = {}
    for path in IMPORT_PATHS:
        found[f"import path {path}"] = {"callable": callable(pkgutil.resolve_name(path))}
    return found


def _class(name, cls):
    bases = [
        base.__name__
        for base in cls.__mro__[1:-1]
        if base.__module__ == "builtins" or base.__name__ in foveate.__all__
    ]
    if issubclass(cls, BaseException):
        return {name: {"bases": bases}}
    found = _signature(name, cls.__init__, skip=1)
    found[name]["bases"] = bases
    if dataclasses.is_dataclass(cls):
        facts = {} if cls.__dataclass_params__.frozen else {"writable": True}
        for field in dataclasses.fields(cls):
            found[f"{name}.{field.name}"] = {"kind": "attribute", **facts}
            if field.init and field.default_factory is not dataclasses.MISSING:
                found[f"{name}({field.name})"]["default"] = _plain(field.default_factory())
    for member in dir(cls):
        full_name = f"{name}.{member}"
        if full_name in found or (member.startswith("_") and member not in SPECIAL_METHODS):
            continue
        value = getattr(cls, member)
        if not callable(value):
            found[full_name] = {"kind": "attribute"}
        elif member in ("__enter__", "__exit__"):  # Python fixes their parameters
            found[full_name] = {"kind": "method"}
        elif inspect.isfunction(inspect.getattr_static(cls, member)):
            found |= _signature(full_name, value, skip=1)
            found[full_name]["kind"] = "method"
        else:
            found |= _signature(full_name, value)
            found[full_name]["kind"] = "static or class method"
    return found


def _signature(name, function, skip=0):
    found = {name: {"requires": []}}
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            stars = "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
            found[f"{name}({stars})"] = {}
            continue
        facts = {}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts["position"] = position
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            facts["keyword"] = True
        if parameter.default is parameter.empty:
            found[name]["requires"].append(parameter.name)
        else:
            facts["default"] = _plain(parameter.default)
        found[f"{name}({parameter.name})"] = facts
    return found


def engine_options():
    return {name: {"default": value} for name, value in _plain(EngineOptions.parse({})).items()}


def config_keys():
    least = {"models": [{"model": "org/name", "autoscaling": {"max_replicas": 1}}, "org/other"]}
    values = _config_values(ServerConfig.parse(least))
    scaled, fixed = values.pop("models")
    found = {name: {"default": value} for name, value in values.items()}
    for name, value in fixed.items():
        found[f"models[].{name}"] = {} if name == "model" else {"default": value}
    for name, value in scaled["autoscaling"].items():
        facts = {} if name == "max_replicas" else {"default": value}
        found[f"models[].autoscaling.{name}"] = facts
    return found


def load_config(path):
    """Returns the value that the server takes for each key, with the models by their numbers."""
    values = _config_values(ServerConfig.parse(read_settings(path)))
    values["models"] = {str(number): model for number, model in enumerate(values["models"])}
    return values


def _config_values(config):
    models = [_plain(model) | _plain(model.options) for model in config.models]
    return _plain(config) | {"models": models}


def _plain(value):
    return json.loads(json.dumps(value, default=_fields_or_text))


def _fields_or_text(value):
    if isinstance(value, pydantic.BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return str(value)


def commands():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        context = command.context_class(command)
        required = []
        found[f"foveate {name}"] = {"requires": required}
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        for number, argument in enumerate(arguments, start=1):
            label = f"argument {number}"
            found[f"foveate {name} {label}"] = _parameter(argument, context)
            if argument.required:
                required.append(label)
        for flag in (one for one in command.params if one.param_type_name == "option"):
            facts = _parameter(flag, context)
            for spellings, sets in ((flag.opts, True), (flag.secondary_opts, False)):
                own = facts | {"sets": sets} if flag.is_flag else facts
                if len(spellings) > 1:
                    own = own | {"spellings": sorted(spellings)}
                for spelling in spellings:
                    found[f"foveate {name} {spelling}"] = own
            if flag.required:
                required.append(max(flag.opts, key=len))
    return found


def _parameter(parameter, context):
    facts = {} if parameter.required else {"default": _plain(parameter.default)}
    if getattr(parameter, "is_flag", False):
        return facts
    repeats = parameter.multiple or parameter.nargs == -1
    facts["accepts"] = []
    for text in FLAG_VALUES:
        with contextlib.suppress(typer.BadParameter):
            parameter.process_value(context, (text,) if repeats else text)
            facts["accepts"].append(text)
    return facts | {"repeats": True} if repeats else facts


def outputs(checkpoint):
    """The fields of `foveate plan --json`, and the columns that the predictor adds."""
    found = {}
    plan = ["plan", checkpoint, "--json", "--image", "64x48", "--device-memory", "8GiB"]
    # The first fits. The second does not, so it has a problem and suggestions.
    for arguments in ([], ["--max-model-len", 8192, "--kv-cache-memory-bytes", 10**6]):
        _, printed = run_command(*plan, *arguments)
        _add_fields(found, "foveate plan --json: ", json.loads(printed))
    predictor = foveate.LLMImagePredictor(
        str(checkpoint), prompt="What?", sampling_params={"max_tokens": 1}, device="cpu"
    )
    for column in predictor(pa.table({"image": [encoded(picture(8, 8))]})).schema:
        found[f"LLMImagePredictor: {column.name}"] = {"type": str(column.type)}
    return found


def _add_fields(found, place, value):
    """Adds the path and the JSON type of each field within `value`."""
    if isinstance(value, list):
        for item in value:
            _add_fields(found, f"{place.removesuffix('.')}[].", item)
    # The keys of these objects are data.
    elif isinstance(value, dict) and not place.endswith((".logprobs.top_logprobs[].", ".options.")):
        for name, inner in value.items():
            facts = found.setdefault(f"{place}{name}", {})
            if inner is not None:
                facts["type"] = _json_type(inner)
            _add_fields(found, f"{place}{name}.", inner)


def _json_type(value):
    names = {bool: "boolean", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "number")


def server(checkpoint):
    """Starts a server on the Ray that this process is connected to, and describes it."""
    endpoint = Endpoint(free_port())
    model = {"model": str(checkpoint), "served_model_name": SERVED_NAME, "device": "cpu"}
    with mock.patch.dict(os.environ, KEY_VARIABLES):
        application = foveate.build_app({"models": [model]})
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": endpoint.port})
        serve.run(application, name="foveate")
        wait_until(lambda: endpoint.get("/health").ok)
        found = _routes(endpoint) | _responses(endpoint) | _metrics(endpoint)
        for name, key in KEY_VARIABLES.items():
            response = endpoint.get("/v1/models", headers={"Authorization": f"Bearer {key}"})
            found[f"environment variable {name}"] = {"status": response.status_code}
        for name in serve.status().applications["foveate"].deployments:
            found[f"deployment {name}"] = {}
        return found
    finally:
        serve.shutdown()


def _routes(endpoint):
    schema = endpoint.get("/openapi.json").json()
    found = {}
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {re.sub(r'{.*?}', '{}', path)}"
            query = [one for one in operation.get("parameters", []) if one["in"] == "query"]
            found[route] = {"requires": [one["name"] for one in query if one["required"]]}
            for parameter in query:
                found[f"{route}?{parameter['name']}"] = {}
            if "requestBody" in operation:
                body = operation["requestBody"]["content"]["application/json"]["schema"]
                _add_schema(found, f"{route} request", body, schema["components"]["schemas"])
    return found


def _add_schema(found, place, schema, definitions):
    """Names each field by its path in the body, so the names of the schemas may change."""
    facts = found.setdefault(place, {"accepts": []})
    if "$ref" in schema:
        _add_schema(found, place, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for choice in [*schema.get("anyOf", []), *schema.get("oneOf", [])]:
        _add_schema(found, place, choice, definitions)
    # A null is accepted for every field, whether or not the schema says so.
    if schema.get("type", "null") != "null":
        accepted = schema.get("enum", [schema["type"]])
        facts["accepts"] = sorted({*facts["accepts"], *accepted})
    if schema.get("default") is not None:
        facts["default"] = schema["default"]
    if schema.get("items"):
        _add_schema(found, f"{place}[]", schema["items"], definitions)
    if "properties" in schema:
        facts["requires"] = schema.get("required", [])
        for name, inner in schema["properties"].items():
            _add_schema(found, f"{place}.{name}", inner, definitions)


def _responses(endpoint):
    (message,) = about(picture(16, 8))
    message["content"][-1] |= IGNORED_IN_PART
    conversation = {"model": SERVED_NAME, "messages": [message | IGNORED_IN_MESSAGE]}
    sampling = {"max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
    sampling |= IGNORED_IN_ANY_REQUEST
    chat = conversation | sampling | IGNORED_IN_CHAT | {"logprobs": True, "top_logprobs": 1}
    completion = sampling | IGNORED_IN_COMPLETION | {"prompt": "Hello", "logprobs": 1}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    responses = {
        "chat": endpoint.post("/v1/chat/completions", chat),
        "chat stream": endpoint.post("/v1/chat/completions", chat | stream),
        "completion": endpoint.post("/v1/completions", completion),
        "completion stream": endpoint.post("/v1/completions", completion | stream),
        "tokenize": endpoint.post("/tokenize", conversation | IGNORED_IN_TOKENIZE),
        "models": endpoint.get("/v1/models"),
        "model": endpoint.get(f"/v1/models/{SERVED_NAME}"),
        "health": endpoint.get("/health", headers={}),
        "playground": endpoint.get("/", headers={}),
        "metrics": endpoint.get("/metrics", headers={}),
        "unknown field": endpoint.post("/v1/completions", {"prompt": "Hello", "unknown": 1}),
        "unknown model": endpoint.get("/v1/models/unknown"),
        "missing key": endpoint.get("/v1/models", headers={}),
    }
    found = {}
    for name, response in responses.items():
        content_type = response.headers["Content-Type"].partition(";")[0]
        facts = {"status": response.status_code, "content_type": content_type}
        bodies = []
        if content_type == "application/json":
            bodies = [response.json()]
        elif content_type == "text/event-stream":
            *events, facts["last_event"] = response.text.strip().split("\n\n")
            bodies = [json.loads(event.removeprefix("data: ")) for event in events]
        for body in bodies:
            _add_fields(found, f"{name} response.", body)
            if "object" in body:
                facts["object"] = body["object"]
            if "error" in body:
                facts["error"] = {key: body["error"][key] for key in ("type", "param", "code")}
        found[f"{name} response"] = facts
    # This is null until the replica's first report arrives.
    for name in ("models response.data[]", "model response"):
        found.get(f"{name}.max_model_len", {}).pop("type", None)
    return found


def _metrics(endpoint):
    # An engine's metrics have no samples until its first report arrives.
    wait_until(lambda: 'engine="' in endpoint.get("/metrics").text)
    found = {}
    for family in text_string_to_metric_families(endpoint.get("/metrics").text):
        for sample in family.samples:
            found[f"metric {sample.name}"] = {"type": family.type, "labels": sorted(sample.labels)}
    return found
