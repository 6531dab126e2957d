"""Downloads under the default policy, from servers on loopback.

tests/deploy/gateway/test_media.py covers the server's policy.
"""

import asyncio
import base64
import contextlib
import multiprocessing
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

import pytest

from foveate.processors.errors import RequestError
from foveate.processors.media.fetch_policy import FetchPolicy
from foveate.processors.media.sources import download
from tests.support.web import WebServer


def get(url, max_bytes=10**6, **policy):
    return download(url, max_bytes, FetchPolicy(**policy)).content


@pytest.fixture(autouse=True)
def no_proxy_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def web():
    with WebServer({"a": b"pixels" * 10}) as server:
        yield server


class RecordingHandler(BaseHTTPRequestHandler):
    """Records each request. It also acts as a proxy that forwards nothing."""

    def do_GET(self):
        self.server.requests.append((self.requestline, self.headers))
        self.send_response(203)
        self.send_header("Content-Security-Policy", "x" * 20_000)
        self.end_headers()
        self.wfile.write(b"recorded")

    def do_CONNECT(self):
        self.server.requests.append((self.requestline, self.headers))
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def recorder():
    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.requests = []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_the_request_has_the_user_agent_and_no_netrc_password(recorder, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert get(f"http://{recorder.address}/é x|y?s=a%2Fb%3D") == b"recorded"
    ((line, headers),) = recorder.requests
    assert line == "GET /%C3%A9%20x%7Cy?s=a%2Fb%3D HTTP/1.1"
    assert (headers["User-Agent"], headers["Authorization"]) == ("foveate", None)


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_http_proxy_and_no_proxy(web, recorder, monkeypatch, scheme):
    monkeypatch.setenv("http_proxy", f"{scheme}me:p%40ss@{recorder.address}")
    assert get(f"{web.url}/a") == b"recorded"
    ((line, headers),) = recorder.requests
    assert line == f"GET {web.url}/a HTTP/1.1"
    assert headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    monkeypatch.setenv("no_proxy", f"127.0.0.1:{web.port}")
    assert get(f"{web.url}/a") == web.files["a"]


@pytest.mark.parametrize("scheme", ["http://", "https://", ""])
def test_https_proxy(web, recorder, monkeypatch, scheme):
    monkeypatch.setenv("https_proxy", f"{scheme}me:secret@{recorder.address}")
    with pytest.raises(RequestError, match="403") as caught:
        get(f"https://127.0.0.1:{web.port}/a?key=secret")
    assert recorder.requests[0][0] == f"CONNECT 127.0.0.1:{web.port} HTTP/1.1"
    assert "secret" not in str(caught.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificates_are_verified_against_ssl_cert_file(monkeypatch, tmp_path):
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")

    class TlsServer(WebServer):
        def get_request(self):
            connection, address = super().get_request()
            return context.wrap_socket(connection, server_side=True), address

    with TlsServer({"a": b"pixels"}) as server:
        url = f"https://127.0.0.1:{server.port}/a"
        with pytest.raises(RequestError, match="CERTIFICATE_VERIFY_FAILED"):
            get(url, retry_delays=[1000])  # a retry would time the test out
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert get(url) == b"pixels"


def test_ten_redirects_are_followed(web):
    web.files |= {str(n): f"/{n - 1}" for n in range(1, 11)} | {"0": "/a"}
    assert get(f"{web.url}/9") == web.files["a"]
    with pytest.raises(RequestError, match="redirects over 10 times"):
        get(f"{web.url}/10")


def test_a_long_body_is_truncated_just_over_the_limit(web):
    web.files["long"] = bytes(10**7)
    assert 1000 < len(get(f"{web.url}/long", 1000)) < 10**6


def test_there_is_no_retry_by_default(web):
    web.faults["a"] = [503, 0]
    for message in ("503", "Cannot fetch"):  # the second response is cut short
        with pytest.raises(RequestError, match=message):
            get(f"{web.url}/a")
    assert web.hits["/a"] == 2


def test_timeouts(web):
    web.files["slow"] = lambda file: time.sleep(2)
    with pytest.raises(RequestError, match="timed out"):
        get(f"{web.url}/slow", idle_timeout=0.1)
    with pytest.raises(RequestError, match=r"not done after 0\.1 s"):
        get(f"{web.url}/slow", timeout=0.1)


class DrippingHandler(BaseHTTPRequestHandler):
    """Sends a byte at a time for three seconds, which never trips the idle timeout."""

    def do_GET(self):
        self.server.hits += 1
        start, drip = {
            "/headers": (b"HTTP/1.1 200 OK\r\nX-Slow: ", 60),
            "/body": (b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n", 60),
            "/redirects": (b"HTTP/1.0 302 Found\r\nLocation: /redirects\r\nX-Slow: ", 4),
            "/failures": (b"HTTP/1.0 503 Busy\r\nX-Slow: ", 4),
        }[self.path]
        with contextlib.suppress(OSError):
            self.wfile.write(start)
            for _ in range(drip):
                time.sleep(0.05)
                self.wfile.write(b"x")
            self.wfile.write(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("path", "max_hits"), [("headers", 1), ("body", 1), ("redirects", 3), ("failures", 3)]
)
def test_one_deadline_covers_a_download_with_its_redirects_and_retries(path, max_hits):
    with ThreadingHTTPServer(("127.0.0.1", 0), DrippingHandler) as server:
        server.hits = 0
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        with pytest.raises(RequestError, match=r"not done after 0\.5 s|503"):
            get(f"http://127.0.0.1:{server.server_port}/{path}", timeout=0.5, retry_delays=[0] * 5)
        server.shutdown()
    assert server.hits <= max_hits


def test_a_retry_that_would_start_after_the_deadline_is_not_awaited(web):
    web.faults["a"] = [503]
    with pytest.raises(RequestError, match="503"):
        get(f"{web.url}/a", timeout=5, retry_delays=[10])


def test_the_deadline_covers_the_name_lookup(monkeypatch):
    answered = threading.Event()
    released = threading.Event()

    def stuck_lookup(*_, **__):
        released.wait(10)
        answered.set()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", stuck_lookup)
    with pytest.raises(RequestError, match="not done after"):
        get("http://localhost/a", timeout=0.1)
    assert not answered.is_set()
    released.set()


def test_errors_contain_no_credentials():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refused = f"127.0.0.1:{closed.getsockname()[1]}"
        for host in (refused, "", "[", "127.0.0.1:99999", f"{refused}/\ud83d"):
            with pytest.raises(RequestError, match="Cannot fetch") as caught:
                get(f"http://me:secret@{host}/a?key=secret")
            assert b"secret" not in str(caught.value).encode()
            assert caught.value.code == "download failed"


def test_from_threads_and_from_a_running_event_loop(web):
    async def in_a_loop():
        return get(f"{web.url}/a")

    assert asyncio.run(in_a_loop()) == web.files["a"]
    with ThreadPoolExecutor(16) as threads:
        assert set(threads.map(get, [f"{web.url}/a"] * 32)) == {web.files["a"]}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_in_a_forked_process(web):
    expected = get(f"{web.url}/a")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(get, [f"{web.url}/a"]).get(60) == expected


def test_aiohttp_is_imported_only_for_a_download():
    code = "import sys, foveate.processors.media.images; sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
