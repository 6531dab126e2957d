"""From flags and files to the application, without starting it."""

import os
import pickle
import socket
from unittest import mock

import pytest
from typer.testing import CliRunner

from foveate import build_app
from foveate.cli import app
from foveate.deploy import local
from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.auth import ApiKeys
from foveate.deploy.gateway.replica_router import choose
from foveate.workers.config.options import EngineOptions

# As a user may have stored it. It must open in every later release.
FORMAT_1 = """
format_version: 1
api_key: [first, second]
allowed_origins: https://app.example
allowed_media_domains: [images.example]
allowed_media_networks: [10.0.0.0/8]
trust_request_chat_template: false
trust_request_mm_kwargs: false
max_request_bytes: 1000000
max_queued_bytes: 9000000
max_n: 8
media_timeout: 5
start_timeout: 60
shutdown_timeout: 30
models:
  - org/plain
  - model: org/shared
    served_model_name: [a, b]
    gpu_share: 0.25
    replicas: 2
    num_cpus: 4
    resources: {small_gpu: 0.01}
    max_num_queued_reqs: 100
    max_model_len: 8K
  - model: org/large
    device: cuda
    tensor_parallel_size: 2
    autoscaling: {min_replicas: 0, max_replicas: 3, initial_replicas: 1,
                  target_ongoing_requests: 8, upscale_delay_s: 5, downscale_delay_s: 60}
"""


@pytest.fixture(autouse=True)
def restored_environment():
    with mock.patch.dict(os.environ):
        yield


def parsed(*arguments):
    with mock.patch("foveate.deploy.server.run_server") as run:
        CliRunner().invoke(app, ["serve", *map(str, arguments)], catch_exceptions=False)
    return run.call_args.args[:2]


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "server.yaml").write_text(FORMAT_1)
    return tmp_path / "server.yaml"


def test_a_stored_file_gives_each_model_its_own_options(stored):
    config, http = parsed("--config", stored, "--max-n", 4, "--dtype", "half")
    assert http == {"host": "127.0.0.1", "port": 8000}
    assert (config.max_n, config.media_timeout, config.api_key) == (4, 5, ["first", "second"])
    assert [model.names for model in config.models] == [["org/plain"], ["a", "b"], ["org/large"]]
    assert [model.options.max_model_len for model in config.models] == [None, 8192, None]
    assert [(m.min_replicas, m.max_replicas) for m in config.models] == [(1, 1), (2, 2), (0, 3)]
    assert {model.options.dtype for model in config.models} == {"float16"}


def test_the_application_holds_no_key(stored):
    arguments = build_app({"config": stored})._bound_deployment.init_args
    _, keys, models = arguments
    assert list(models) == ["org-plain", "a", "org-large"]
    assert b"second" not in pickle.dumps(arguments[:2])
    assert (
        keys.is_authorized("Bearer first")
        and keys.is_authorized("bearer second")
        and not keys.is_authorized("")
    )


def test_a_command_line_of_vllm(caplog):
    line = """org/model --host 0.0.0.0 --port 9000 --api-key k l --served-model-name a b -tp 2
        -dp 3 -pp 1 --dtype bfloat16 --max-model-len 8k --trust-remote-code --seed 5 --enforce-eager
        --gpu-memory-utilization 0.8 --limit-mm-per-prompt {"image":2} --load-format auto
        --no-enable-prefix-caching --enable-prompt-tokens-details --max-num-queued-reqs 50
        --allowed-origins ["https://a.example"] --allowed-media-domains a.example
        --allowed-origins https://b.example
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
        --disable-log-stats"""
    config, http = parsed(*line.split())
    (model,) = config.models
    assert (http["port"], model.names, model.replicas, model.max_requests) == (
        9000,
        ["a", "b"],
        3,
        50,
    )
    assert (config.api_key, config.allowed_media_domains) == (["k", "l"], ["a.example"])
    assert config.allowed_origins == ["https://a.example", "https://b.example"]
    assert model.options == EngineOptions(
        model="org/model",
        tensor_parallel_size=2,
        dtype="bfloat16",
        max_model_len=8000,
        trust_remote_code=True,
        seed=5,
        enforce_eager=True,
        gpu_memory_utilization=0.8,
        limit_mm_per_prompt={"image": 2},
        enable_prefix_caching=False,
    )
    assert "disable_log_stats is not needed" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a/b a/b", "two models are named"),
        ("a/b c/d --served-model-name e", "is for one model"),
        ("a/b --api-key k c/d", "Name all models before"),
        ("-pp 2", "only pipeline_parallel_size=1"),
        ("-q bitsandbytes", "quantization must be int8"),
        ("--replicas 3:1", "min_replicas <="),
        ("--replicas many", "replicas: .*integer"),
        ("--gpu-share 0.5 -tp 2", "gpu_share must be left out"),
        ("--allowed-media-networks lan", "allowed_media_networks"),
        ("--allowed-media-domains https://a.example", "bare host"),
        ("--allowed-origins [*]", "not a JSON list"),
        ("--api-key=", "api_key"),
        ("--ssl-keyfile a", "both"),
        ("--port 0", "port must be .* from 1 to 65535"),
        ("--config absent.yaml", "Cannot read absent.yaml"),
    ],
)
def test_an_invalid_flag(line, message):
    with pytest.raises(ValueError, match=message):
        parsed(*line.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": []}, "models: .*at least 1"),
        ({"models": [{"model": "a", "replica": 2}]}, r"models\[0\].*Did you mean 'replicas'"),
        ({"models": [{"model": "a", "dtype": "int4"}]}, "dtype must be"),
        ({"models": [{"model": "a", "replicas": 1, "autoscaling": {"max_replicas": 2}}]}, "both"),
        ({"port": 1}, "flag of `foveate serve`"),
        ({"dtype": "half"}, "entry of `models`"),
        ({"max_nn": 1}, "Did you mean 'max_n'"),
        ({"format_version": 2}, "format_version"),
    ],
    ids=range(8),
)
def test_an_invalid_setting(settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        ServerConfig.parse({"models": "a", "api_key": "hidden"} | settings)
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "threads"), [({}, 8), ({"num_threads": 3}, 3), ({"num_cpus": 4}, None)]
)
def test_replicas_divide_the_cores_unless_a_setting_gives_their_threads(
    monkeypatch, tiny, settings, threads
):
    """Without `num_threads`, a replica takes a thread for each CPU that it reserves."""
    monkeypatch.setattr(local, "usable_cores", lambda: 16)
    config = ServerConfig.parse({"models": [{"model": str(tiny), "replicas": 2, **settings}]})
    assert local.fitted_to_this_machine(config).models[0].options.num_threads == threads


def test_an_empty_key_in_the_environment_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("FOVEATE_API_KEY", "")
    with pytest.raises(ValueError, match="empty"):
        ApiKeys([])


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="--port"):
        arguments = ["serve", "--port", str(taken.getsockname()[1])]
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_new_replica_takes_only_its_own_part_of_the_images():
    three = dict.fromkeys("abc", 0)
    four = dict.fromkeys("abcd", 0)
    moves = [
        choose(str(n), four) for n in range(400) if choose(str(n), three) != choose(str(n), four)
    ]
    assert set(moves) == {"d"} and 60 < len(moves) < 140
