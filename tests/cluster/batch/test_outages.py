"""An image host or a bucket that stops answering does not turn rows into errors."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foveate.cluster import storage
from foveate.cluster.data import fetching, outages
from foveate.cluster.data.outages import OutageWatch
from foveate.cluster.storage import Location, SourceUnavailable
from foveate.processors.errors import RequestError
from foveate.processors.media.fetch_policy import FetchPolicy
from tests.cluster.batch.test_inputs import contents, write_shard
from tests.support.jobs import Job, column_by_id, read_input, write_manifest
from tests.support.web import WebServer


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(fetching, "_POLICY", FetchPolicy())
    monkeypatch.setattr(outages, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(storage, "RETRY_DELAYS", (0.01,))


def test_a_download_waits_for_a_host_that_has_served(web, files):
    watch = OutageWatch(60)
    watch.fetch(f"{web.url}/0.png", 10**6)
    web.faults.update({"0.png": [503] * 5, "1.png": [503] * 6})
    assert watch.fetch(f"{web.url}/1.png", 10**6).content == files["1.png"]


def test_a_bad_url_and_a_host_that_never_served_fail_only_their_rows(web):
    watch = OutageWatch(60)
    web.faults["1.png"] = [500] * 100
    for _ in range(2):
        with pytest.raises(RequestError, match="500"):
            watch.fetch(f"{web.url}/1.png", 10**6)
        watch.fetch(f"{web.url}/0.png", 10**6)
    assert web.hits["/1.png"] == 3


def test_only_a_main_host_stops_the_job(web, files):
    watch = OutageWatch(0.05)
    with WebServer(files) as small:
        watch.fetch(f"{small.url}/0.png", 10**6)
    for _ in range(30):
        watch.fetch(f"{web.url}/0.png", 10**6)
    with pytest.raises(RequestError):
        watch.fetch(f"{small.url}/1.png", 10**6)
    web.faults["0.png"] = [503] * 10**4
    with pytest.raises(SourceUnavailable, match="has stopped answering"):
        watch.fetch(f"{web.url}/0.png", 10**6)


@pytest.mark.slow
def test_a_job_stops_for_an_outage_and_the_same_command_finishes_it(
    cpu_node, web, flags, texts, tmp_path
):
    rows = [(n, f"{web.url}/{n % 7}.png?{n}") for n in range(300)]
    arguments = [write_manifest(tmp_path / "list.csv", ["id", "url"], rows), tmp_path / "out"]
    arguments += [*flags, "--address", cpu_node.address, "--outage-timeout", 1]

    def go_down(_):
        if len(web.hits) == 150:
            web.faults.update({name: [503] * 10**4 for name in texts})

    web.before_each = go_down
    output = Job(*arguments).finish(1)
    assert "has stopped answering" in output and "Traceback" not in output
    assert set(column_by_id(tmp_path / "out", "error").values()) == {None}
    web.before_each = lambda path: None
    web.faults.clear()
    Job(*arguments).finish()
    expected = {str(n): texts[f"{n % 7}.png"] for n in range(300)}
    assert column_by_id(tmp_path / "out", "generated_text") == expected


class Bucket(BaseHTTPRequestHandler):
    """As much of S3 as a read needs. SeaweedFS neither fails on demand nor keeps // in a key."""

    def do_HEAD(self):
        content = self.server.objects.get(self.path.removeprefix("/b/"))
        self._reply(404 if content is None and self.path != "/b" else 200, len(content or b""))

    def do_GET(self):
        url = urlsplit(self.path)
        if url.query:
            body = self._listing(parse_qs(url.query).get("prefix", [""])[0]).encode()
        elif self.server.failures:
            self.server.failures -= 1
            return self._reply(503, 0)
        else:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = self.server.objects[url.path.removeprefix("/b/")][first : last + 1]
        self._reply(200, len(body))
        return self.wfile.write(body)

    def _listing(self, prefix):
        rests = [key.removeprefix(prefix) for key in self.server.objects if key.startswith(prefix)]
        entries = {
            f"<CommonPrefixes><Prefix>{prefix}{rest.partition('/')[0]}/</Prefix></CommonPrefixes>"
            if "/" in rest
            else f"<Contents><Key>{prefix}{rest}</Key><Size>1</Size></Contents>"
            for rest in rests
        }
        count = f"<KeyCount>{len(entries)}</KeyCount>"
        return f"<ListBucketResult>{count}{''.join(sorted(entries))}</ListBucketResult>"

    def _reply(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects = {}
        server.failures = 0
        query = f"?endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=us-east-1"
        server.url = lambda key: f"s3://anonymous@b/{key}{query}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["a.parquet", "a.tar"])
def test_a_bucket_that_answers_503_is_not_a_damaged_file(bucket, tmp_path, name):
    if name == "a.tar":
        write_shard(tmp_path / name, {"0.jpg": b"one"})
    else:
        pq.write_table(pa.table({"image": [b"one"]}), tmp_path / name)
    bucket.objects[name] = (tmp_path / name).read_bytes()
    bucket.failures = 1
    assert contents(read_input(bucket.url(name))[0][0]) == [b"one"]
    bucket.failures = 10**4
    with pytest.raises(SourceUnavailable, match="503"):
        read_input(bucket.url(name))


def test_a_key_with_two_slashes_is_reported(bucket, caplog):
    bucket.objects = dict.fromkeys(["in/a.jpg", "in//b.jpg", "in/c//d.jpg"], b"1")
    assert [row.id for row in read_input(bucket.url("in"))[0]] == ["s3://b/in/a.jpg"]
    assert "s3://b/in//" in caplog.text and "s3://b/in/c//" in caplog.text


@pytest.mark.timeout(60)
def test_google_cloud_storage_that_cannot_be_reached(monkeypatch):
    monkeypatch.setattr(storage, "_GCS_RETRY_SECONDS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        query = f"endpoint_override=127.0.0.1:{closed.getsockname()[1]}&scheme=http"
        with pytest.raises(SourceUnavailable):
            Location.parse(f"gs://anonymous@b/in?{query}").info()
