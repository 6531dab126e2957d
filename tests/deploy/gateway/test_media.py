"""The guards on image URLs, with a stand-in resolver and servers on loopback."""

import asyncio
import socket
import time
from ipaddress import ip_network

import pytest
from aiohttp.abc import AbstractResolver

from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.media import MediaLoader
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.requests import MediaUrls
from foveate.processors.media.fetch_policy import FetchPolicy
from tests.support.web import WebServer

# One loopback address is allowed, like a public host. The other is a private service.
OPEN = "127.0.0.2"
CLOSED = "127.0.0.1"


class Resolver(AbstractResolver):
    """Returns each name's listed DNS answers in order."""

    def __init__(self, answers):
        self._answers = {name: iter(replies) for name, replies in answers.items()}

    async def resolve(self, host, port=0, family=0):
        if host not in self._answers:
            raise OSError("no such name")
        entry = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [entry | {"host": address} for address in next(self._answers[host]).split()]

    async def close(self):
        pass


def fetch(*urls, names=None, charge=lambda size: None, **settings):
    model = {"model": "any", "max_image_bytes": 100_000}
    config = ServerConfig.parse({"models": [model], "allowed_media_networks": OPEN} | settings)

    given = MediaUrls(urls)

    async def run():
        media = MediaLoader(config, Resolver(names or {}))
        try:
            return list((await media.gather(given, config.models[0].options, charge)).values())
        finally:
            await media.fetcher.aclose()

    return asyncio.run(run())


@pytest.fixture
def private():
    with WebServer({"a": b"secret"}, CLOSED) as host:
        yield host
        assert not host.hits


@pytest.fixture
def public():
    with WebServer({"a": b"pixels"}, OPEN) as host:
        yield host


def test_addresses_are_classified_without_a_connection():
    closed = """
        127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1
        192.0.0.192 168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fc00::1 fec0::1
        ff02::1 ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a00:1 2002:7f00:1:: 2001::1 0x7f.1 2130706433
    """
    is_allowed = FetchPolicy(allowed_networks=[]).allows_address
    assert not [address for address in closed.split() if is_allowed(address)]
    assert all(is_allowed(a) for a in ("1.2.3.4", "2600::1", "::ffff:1.2.3.4", "64:ff9b::102:304"))
    lan = FetchPolicy(allowed_networks=[ip_network("10.1.0.0/16")])
    assert [lan.allows_address(a) for a in ("10.1.2.3", "10.2.0.1", "::1")] == [True, False, False]


def test_names_redirects_and_signed_queries(public):
    public.files |= {"b%2Fc?s=x%2By%3D": "/d", "d": f"{public.url}/a", "%C3%A9%20x": b"accent"}
    base = f"http://images.test:{public.port}"
    sizes = []
    urls = (f"{base}/b%2Fc?s=x%2By%3D", f"{base}/é x")
    names = {"images.test": [OPEN] * 3}
    assert fetch(*urls, names=names, charge=sizes.append) == [b"pixels", b"accent"]
    assert sum(sizes) == 12


@pytest.mark.parametrize("host", [CLOSED, "inner.test", "[::ffff:127.0.0.1]", f"{OPEN}@{CLOSED}"])
def test_a_private_address_is_refused_directly_and_after_a_redirect(public, private, host):
    target = f"http://{host}:{private.port}/a"
    public.files["hop"] = target
    for url in (target, f"{public.url}/hop"):
        with pytest.raises(ApiError, match="private, loopback or link-local"):
            fetch(url, names={"inner.test": [CLOSED]})


@pytest.mark.parametrize("host", ["2130706433", "127.1", "0x7f.0.0.1", "0177.0.0.1"])
def test_odd_spellings_of_an_address(private, host):
    with pytest.raises(ApiError, match="Cannot fetch"):
        fetch(f"http://{host}:{private.port}/a")


def test_the_address_that_was_checked_is_the_one_connected_to(private):
    with WebServer({"a": b"pixels"}, OPEN, private.port):
        url = f"http://rebinding.test:{private.port}/a"
        assert fetch(url, names={"rebinding.test": [OPEN, CLOSED]}) == [b"pixels"]
        assert fetch(url, names={"rebinding.test": [f"{CLOSED} {OPEN}"]}) == [b"pixels"]


def test_a_proxy_in_the_environment_is_not_used(public, private, monkeypatch):
    monkeypatch.setenv("http_proxy", private.url)
    monkeypatch.setenv("no_proxy", "")
    assert fetch(f"{public.url}/a") == [b"pixels"]


def test_allowed_domains_hold_at_every_hop(public):
    def at(host, path="/a"):
        names = {name: [OPEN] for name in ("good.test", "bad.test", "good.test.bad.test")}
        url = f"http://{host}:{public.port}{path}"
        return fetch(url, names=names, allowed_media_domains=["Good.test"])

    public.files["hop"] = f"http://bad.test:{public.port}/a"
    assert at("good.test") == [b"pixels"]
    for target in (
        ["bad.test"],
        ["good.test.bad.test"],
        ["good.test@bad.test"],
        ["good.test", "/hop"],
    ):
        with pytest.raises(ApiError, match=r"bad\.test is not in --allowed-media-domains"):
            at(*target)
    assert public.hits == {"/a": 1, "/hop": 1}


def huge(file):
    for _ in range(2000):
        file.write(bytes(10_000))


def slow(file):
    for _ in range(100):
        file.write(b".")
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (None, "status 404"),
        ("/b?token=hidden", "redirects over 3 times"),
        ("file:///a.png", r"not http\(s\)"),
        ("http://", "Cannot fetch"),
        (bytes(100_001), "over 100,000 bytes"),
        (huge, "over 100,000 bytes"),
        (slow, "over 1 seconds"),
    ],
    ids=range(7),
)
def test_a_server_that_misbehaves(public, page, message):
    public.files["b?token=hidden"] = page
    sizes = []
    with pytest.raises(ApiError, match=message) as caught:
        fetch(f"{public.url}/b?token=hidden", media_timeout=1, charge=sizes.append)
    assert caught.value.status == 400 and "hidden" not in caught.value.message
    assert sum(sizes) <= 100_000


def test_the_downloads_of_one_request_have_a_limit_together(public):
    public.files |= {str(n): bytes(60_000) for n in range(3)}
    with pytest.raises(ApiError, match="downloads are over 150,000"):
        fetch(*(f"{public.url}/{n}" for n in range(3)), max_request_bytes=150_000)


@pytest.mark.parametrize(
    "url", ["http://", "http://[", "http://a b/", "http://no.test:99999", "https://\0"]
)
def test_a_malformed_url(url):
    with pytest.raises(ApiError, match="Cannot fetch"):
        fetch(url)
