"""A real S3 server on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
from unittest import mock

import pytest
from pyarrow import fs

from foveate.cluster import storage
from tests.support.clusters import wait_until
from tests.support.server import free_port

BUCKET = "photos"


@contextlib.contextmanager
def s3_server(folder):
    """Yields a client, and sets the variables that point other clients at this server."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS, whose program is `weed`")
    key = {"accessKey": "dummy", "secretKey": "dummy-secret"}
    identity = {
        "name": "tests",
        "credentials": [key],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    port = free_port()
    flags = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true"}
    flags |= {"s3.config": folder / "s3.json", "s3.port": port, "s3.port.grpc": free_port()}
    flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "master.raftHashicorp": "true"}
    flags |= {"master.electionTimeout": "1s", "master.volumeSizeLimitMB": 64, "volume.max": 50}
    for part in ("master", "volume", "filer"):
        flags |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
    variables = {
        "AWS_ACCESS_KEY_ID": key["accessKey"],
        "AWS_SECRET_ACCESS_KEY": key["secretKey"],
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
        mock.patch.dict(os.environ, variables),
    ):
        try:
            client = fs.S3FileSystem(
                endpoint_override=variables["AWS_ENDPOINT_URL"],
                region="us-east-1",
                allow_bucket_creation=True,
            )
            wait_until(lambda: _has_bucket(client, server, folder))
            yield client
        finally:
            server.kill()
            storage._filesystem.cache_clear()  # its clients have this server's port


def upload(client, key, content):
    with client.open_output_stream(f"{BUCKET}/{key}", compression=None) as stream:
        stream.write(content)


def _has_bucket(client, server, folder):
    assert server.poll() is None, (folder / "log").read_text()[-2000:]
    with contextlib.suppress(OSError):
        client.create_dir(BUCKET)
        upload(client, "ready", b"1")
        return True
