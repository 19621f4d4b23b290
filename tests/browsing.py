"""Headless Chromium, and the page's controls."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

needs_browser = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium on the PATH")


@contextmanager
def open_browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=QUIET)


def setting(page, label):
    if page.locator("#settings").is_hidden():
        page.get_by_role("button", name="Settings").click()
    return page.get_by_label(label)


def button(page, name):
    return page.get_by_role("button", name=name)


def ask(page, text, name="Send", tokens=30):
    setting(page, "Seed").fill("1")
    setting(page, "Most tokens").fill(str(tokens))
    page.get_by_label("Message").fill(text)
    button(page, name).click()
