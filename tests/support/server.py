"""`foveate serve` as a real process, and a client for it."""

import base64
import contextlib
import http.client
import json
import os
import secrets
import socket
import subprocess
import sys
import time

import openai
import psutil
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clusters import wait_until
from tests.support.pictures import encoded

KEY = "sk-a-key-for-tests"
_PROGRAM = (sys.executable, "-m", "foveate")


def free_port():
    """From below the ephemeral range, so that no other socket takes it before its server starts."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def data_url(content):
    content = content if isinstance(content, bytes) else encoded(content)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def about(*images, question="What is this?", **image_fields):
    urls = [image if isinstance(image, str) else data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url, **image_fields}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


class Endpoint:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120
        )
        self.headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}

    def chat(self, model, messages, max_tokens=12, extra=None, **fields):
        return self.client.chat.completions.create(
            model=model, messages=messages, max_tokens=max_tokens, extra_body=extra, **fields
        )

    def get(self, path, **options):
        return requests.get(self.url + path, **{"headers": self.headers, "timeout": 60} | options)

    def post(self, path, body, **options):
        data = json.dumps(body) if isinstance(body, dict) else body
        options = {"headers": self.headers, "timeout": 120} | options
        return requests.post(self.url + path, data, **options)

    def begin(self, model, messages, **fields):
        """Sends a request and does not wait. Close the connection to disconnect."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps({"model": model, "messages": messages, **fields})
        connection.request("POST", "/v1/chat/completions", body, self.headers)
        return connection

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        named = (s for family in families for s in family.samples if s.name == f"foveate:{name}")
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def metric(self, name, model, **labels):
        return sum(sample.value for sample in self.samples(name, model_name=model, **labels))

    def wait_for(self, model, **values):
        deadline = time.monotonic() + 30
        while (seen := {name: self.metric(name, model) for name in values}) != values:
            assert time.monotonic() < deadline, seen
            time.sleep(0.1)

    def wait_until_idle(self, model):
        self.wait_for(model, queued_requests=0, queued_bytes=0)
        time.sleep(1.5)  # for the replica's next metrics report
        self.wait_for(model, num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)

    def state(self, model):
        return self.get("/health").json()["models"][model]


class Server(Endpoint, contextlib.AbstractContextManager):
    def __init__(self, folder, *arguments, settings=None, environment=None, program=_PROGRAM):
        super().__init__(free_port())
        self._log = folder / "server.log"
        if settings:
            (folder / "server.yaml").write_text(yaml.safe_dump(settings))
            arguments = ("--config", "server.yaml", *arguments)
        command = [*program, "serve", "--port", self.port, *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, command)],
                cwd=folder,
                env=os.environ | {"FOVEATE_API_KEY": KEY} | (environment or {}),
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    def processes(self, title=""):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (title in " ".join(process.cmdline()))
        return found

    def replicas(self, name):
        return self.processes(f"ServeReplica:foveate:{name}")

    def __enter__(self):
        try:
            wait_until(lambda: "Serving at" in self.log or self.process.poll() is not None, 400)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
