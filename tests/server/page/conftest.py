"""The page, in headless Chromium. FOREDRAFT_SCREENSHOTS names a folder to keep its pictures in."""

import os
from pathlib import Path

import pytest
from browsing import open_browser
from playwright.sync_api import expect

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def context(browser):
    """Its tabs share a storage. None may raise an error or reach another host."""
    context, errors, hosts = browser.new_context(), [], set()
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda sent: hosts.add(sent.url.split(":")[1]))
    yield context
    context.close()
    assert (errors, hosts) == ([], {"//127.0.0.1"})


@pytest.fixture
def page(context, request):
    yield (page := context.new_page())
    if (folder := os.environ.get("FOREDRAFT_SCREENSHOTS")) and not page.is_closed():
        page.screenshot(path=Path(folder) / f"{request.node.name}.png")
