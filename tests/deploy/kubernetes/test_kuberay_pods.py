"""Runs the overlays on real Ray nodes with logical GPUs. The test acts as the operator."""

import contextlib
import re
import shutil
import time

import pyarrow.dataset
import pytest
import requests

from foveate import SamplingParams
from tests.support.clusters import wait_until
from tests.support.hosts import need_namespaces
from tests.support.hub import StandInHub
from tests.support.kubernetes.manifests import Workload
from tests.support.kubernetes.pods import HEAD, Pods
from tests.support.pictures import picture
from tests.support.server import KEY, Endpoint, about

pytestmark = pytest.mark.slow

SECRETS = {"api-key": KEY, "hf-token": "hf_for_tests"}
APPLICATIONS = "/api/serve/applications/"
IMAGE = picture(90, 60, 7)


@pytest.fixture
def start(tmp_path, long_context):
    """Starts a workload's minimum pods. They need the Secret's token to download `org/tiny`."""
    need_namespaces("nsenter")
    stack = contextlib.ExitStack()

    def start(workload):
        pods = stack.enter_context(Pods(tmp_path, workload, SECRETS))
        hub = stack.enter_context(StandInHub(HEAD))
        hub.publish("org/tiny", long_context)
        hub.gated["org/tiny"] = SECRETS["hf-token"]
        pods.head.start(HF_ENDPOINT=hub.url)
        wait_until(lambda: answers(pods, "/api/gcs_healthz"), 200)
        for _ in range(workload.workers["minReplicas"]):
            pods.add_worker(HF_ENDPOINT=hub.url)
        return pods, hub

    with stack:
        yield start


def answers(pods, path):
    try:
        return pods.dashboard("GET", path).ok
    except requests.ConnectionError:
        return False


def deploy(pods, workload):
    """Only the models change, and `device`, since `auto` accepts a GPU that torch cannot see."""
    text = re.sub(r"- model: \S+", "- model: org/tiny", workload.spec["serveConfigV2"])
    workload.spec["serveConfigV2"] = text.replace("device: cuda", "device: auto")
    config = workload.serve_config
    assert pods.dashboard("PUT", APPLICATIONS, json=config, headers={}).status_code == 401
    response = pods.dashboard("PUT", APPLICATIONS, json=config)
    assert response.ok, response.text
    return [model["served_model_name"] for model in config["applications"][0]["args"]["models"]]


def running_application(pods):
    time.sleep(1)  # each poll loads the head node
    application = pods.dashboard("GET", APPLICATIONS).json()["applications"]["foveate"]
    assert application["status"] != "DEPLOY_FAILED", application
    return application if application["status"] == "RUNNING" else None


def addresses_of(application, deployment):
    return {replica["node_ip"] for replica in application["deployments"][deployment]["replicas"]}


def assert_the_probes_pass(pods):
    for pod in (pods.head, *pods.workers):
        assert pod.passes("readinessProbe") and pod.passes("livenessProbe"), pod.name


def assert_it_serves(workload, pods, hub, llm):
    assert_the_probes_pass(pods)  # with no replica anywhere
    hub.delay = 1
    names = deploy(pods, workload)
    wait_until(lambda: hub.downloads["org/tiny", "model.safetensors"], 400)
    assert_the_probes_pass(pods)  # within the download
    application = wait_until(lambda: running_application(pods), 400)
    assert_the_probes_pass(pods)

    endpoint, params = Endpoint(8000), SamplingParams(temperature=0, max_tokens=12)
    expected = llm.chat(about(IMAGE), params)[0].outputs[0].text
    assert len(names) == 2 and [model.id for model in endpoint.client.models.list()] == names
    for name in names:
        assert endpoint.chat(name, about(IMAGE)).choices[0].message.content == expected
        assert HEAD not in addresses_of(application, name)
    assert addresses_of(application, "gateway") == {HEAD}
    assert requests.get(f"http://{HEAD}:8000/v1/models", timeout=60).status_code == 401
    pods_with_weights = [
        pod for pod in (pods.head, *pods.workers) if list(pod.models.rglob("model.safetensors"))
    ]
    assert pods_with_weights == pods.workers
    return names


@pytest.mark.parametrize("hardware", ["gpu", "tensor-parallel"])
def test_the_service_answers_the_openai_client(start, hardware, long_context_llm):
    workload = Workload.of(f"{hardware}/service")
    assert_it_serves(workload, *start(workload), long_context_llm)


def test_the_cpu_service_answers_also_while_its_worker_is_deleted(start, long_context_llm):
    workload = Workload.of("cpu/service")
    pods, hub = start(workload)
    name, _ = assert_it_serves(workload, pods, hub, long_context_llm)
    hub.delay = 0
    endpoint, (old,) = Endpoint(8000), pods.workers
    new = pods.add_worker(HF_ENDPOINT=hub.url)

    tokens, usage = 3000, {"include_usage": True}
    extra = {"ignore_eos": True}
    stream = endpoint.chat(name, about(IMAGE), tokens, extra, stream=True, stream_options=usage)
    next(stream)
    old.process.terminate()
    assert list(stream)[-1].usage.completion_tokens == tokens

    old.process.wait(workload.workers["template"]["spec"]["terminationGracePeriodSeconds"])
    assert not old.passes("livenessProbe")
    assert endpoint.chat(name, about(IMAGE)).usage.completion_tokens
    assert addresses_of(wait_until(lambda: running_application(pods), 400), name) == {new.address}


class Job:
    """Submits the entry point through a shell and `ray job submit`, as KubeRay's submitter does."""

    def __init__(self, pods, workload, folder, images):
        self._pods, self._attempts, self._output = pods, 0, folder / "answers"
        (folder / "images").mkdir()
        IMAGE.save(first := folder / "images/0.png")
        for number in range(1, images):
            shutil.copy(first, folder / f"images/{number}.png")
        text = re.sub(r"--model \S+", "--model org/tiny", workload.spec["entrypoint"])
        text = text.replace("--device cuda", "--device auto")
        self._entrypoint = text.replace("s3://BUCKET", str(folder))

    def submit(self):
        self._attempts += 1
        address = f"--address http://{HEAD}:8265"
        submit = f"ray job submit {address} --no-wait --submission-id attempt{self._attempts}"
        self._pods.head.run("bash", "-ce", "--", f"{submit} -- {self._entrypoint} ;")

    def call(self, method, path=""):
        time.sleep(1)
        return self._pods.dashboard(method, f"/api/jobs/attempt{self._attempts}{path}").json()

    def ending(self):
        wait_until(lambda: self.call("GET")["status"] not in ("PENDING", "RUNNING"), 700)
        return self.call("GET")["status"], self.call("GET", "/logs")["logs"]

    def rows(self):
        if not list(self._output.glob("[!_.]*.parquet")):
            return []
        return pyarrow.dataset.dataset(self._output).to_table().to_pylist()


def assert_every_row_is_right(job, count, llm):
    messages = about(IMAGE, question="Describe this image.")
    expected = llm.chat(messages, SamplingParams(temperature=0, max_tokens=256))[0].outputs[0].text
    rows = job.rows()
    assert len(rows) == len({row["id"] for row in rows}) == count
    assert {(row["generated_text"], row["error"]) for row in rows} == {(expected, None)}


@pytest.mark.parametrize("hardware", ["cpu", "tensor-parallel"])
def test_the_job_runs_and_resumes_through_the_job_api(start, hardware, tmp_path, long_context_llm):
    workload = Workload.of(f"{hardware}/job")
    pods, _ = start(workload)
    job = Job(pods, workload, tmp_path, 6)
    job.submit()
    status, log = job.ending()
    assert status == "SUCCEEDED", log
    assert job.call("GET")["driver_info"]["node_ip_address"] == HEAD
    assert not list(pods.head.models.rglob("model.safetensors"))
    assert_every_row_is_right(job, 6, long_context_llm)

    IMAGE.save(tmp_path / "images/late.png")
    job.submit()  # as a retry does
    status, log = job.ending()
    assert status == "SUCCEEDED" and "after 6 finished rows" in log, log
    assert_every_row_is_right(job, 7, long_context_llm)


def test_the_gpu_job_outlives_its_only_worker(start, tmp_path, long_context_llm):
    workload = Workload.of("gpu/job")
    pods, hub = start(workload)
    job = Job(pods, workload, tmp_path, 100)
    job.submit()
    wait_until(lambda: "Rows:" in job.call("GET", "/logs")["logs"], 400)
    pods.workers[0].kill()
    new = pods.add_worker(HF_ENDPOINT=hub.url)
    status, log = job.ending()
    assert status == "SUCCEEDED", log
    assert list(new.models.rglob("model.safetensors"))
    assert_every_row_is_right(job, 100, long_context_llm)
