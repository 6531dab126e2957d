"""The playground, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.playground import sign_in


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def blank_page(browser):
    expect.set_options(timeout=60_000)
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        own = ("http://127.0.0.1:", "http://playground.invalid/", "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(own) or problems.append(r))
        yield page
        assert not problems


@pytest.fixture
def page(blank_page, server):
    return sign_in(blank_page, server.url)
