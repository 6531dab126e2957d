"""The server on a cluster that already runs, with Ray's logical GPUs."""

import subprocess
import sys

import pytest
import ray
import requests
import yaml
from ray import serve

from foveate import SamplingParams
from foveate.deploy.messages import ReplicaRequest, RequestId
from tests.support.clusters import assert_nothing_is_left, wait_until
from tests.support.server import KEY, Endpoint, Server, free_port

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def expected(tiny_llm):
    return tiny_llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text


def assert_an_abandoned_request_is_aborted(endpoint):
    """Simulates a client disconnect whose cancellation Ray lost."""
    gateway = endpoint.samples("queued_requests")[0].labels["gateway"]
    job = ReplicaRequest(RequestId(gateway, -1), ["Hello"] * 10, {"n": 100, "ignore_eos": True})
    model = serve.get_deployment_handle("half", "default").options(stream=True)
    (reply,) = model.generate.remote(job)
    assert reply.status == 503
    endpoint.wait_until_idle("half")


@pytest.mark.slow
def test_serve_run_with_shared_gpus_and_ranks(nodes, tiny, expected, tmp_path):
    common = {"model": str(tiny), "dtype": "float32", "num_cpus": 0.5}
    on_head = common | {"resources": {"node:__internal_head__": 0.01}}
    from_zero = common | {"autoscaling": {"min_replicas": 0, "max_replicas": 1}}
    models = [
        on_head | {"served_model_name": "quarter", "gpu_share": 0.25},
        on_head | {"served_model_name": "half", "gpu_share": 0.5},
        from_zero | {"served_model_name": "ranks", "tensor_parallel_size": 2},
    ]
    endpoint = Endpoint(free_port())
    application = {"import_path": "foveate:build_app", "args": {"models": models, "api_key": KEY}}
    config = {"proxy_location": "HeadOnly", "applications": [application]}
    config["http_options"] = {"host": "127.0.0.1", "port": endpoint.port}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command = ["from ray.serve.scripts import cli; cli()", "run", "--non-blocking", "serve.yaml"]
    with nodes.job():
        try:
            subprocess.run(
                [sys.executable, "-c", *command, "--address", nodes.address],
                cwd=tmp_path,
                check=True,
            )
            wait_until(lambda: endpoint.get("/health").status_code == 200, 120)
            for name in ("quarter", "half", "ranks"):
                assert endpoint.chat(name, HELLO).choices[0].message.content == expected
            assert endpoint.get("/v1/models", headers={}).status_code == 401
            assert ray.available_resources()["GPU"] == pytest.approx(0.25)
            assert_an_abandoned_request_is_aborted(endpoint)
        finally:
            serve.shutdown()
        assert_nothing_is_left()


@pytest.mark.slow
def test_foveate_serve_with_an_address_and_tls(nodes, hub, tiny, expected, tmp_path):
    certificate = ["-keyout", "key.pem", "-out", "cert.pem", "-subj", "/CN=test", "-nodes"]
    subject = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *certificate, *subject], cwd=tmp_path, check=True)
    hub.publish("org/tiny", tiny)
    flags = ["--address", nodes.address, "--device", "cpu", "--dtype", "float32"]
    flags += ["--ssl-keyfile", "key.pem", "--ssl-certfile", "cert.pem", "--root-path", "/models"]
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    with Server(tmp_path, "org/tiny", *flags, environment=environment) as server:
        url = f"https://127.0.0.1:{server.port}/v1/chat/completions"
        body = {"messages": HELLO, "max_tokens": 12}
        response = requests.post(
            url, json=body, headers=server.headers, verify=tmp_path / "cert.pem"
        )
        assert response.json()["choices"][0]["message"]["content"] == expected
    assert server.process.returncode == 0
    with nodes.job():
        assert not serve.status().applications
