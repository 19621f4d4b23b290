"""Headless Chromium, and the page's controls."""

import json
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


def sent_messages(page, text):
    with page.expect_request("**/completions") as sent:
        ask(page, text)
    return sent.value.post_data_json["messages"]


def add_to_requests(page, **fields):
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def answer_with(page, *texts):
    """Answers the requests of a page, or of a context, with these texts in turn. The last one is repeated."""
    waiting = list(texts)

    def answer(route):
        text = waiting.pop(0) if waiting[1:] else waiting[0]
        method = "tree" if route.request.post_data_json.get("speculate", True) else "plain"
        figures = {"method": method, "exact": True, "decode_seconds": 1, "tokens_per_step": 1}
        choice = {"delta": {"content": text}, "token_ids": [1, 2], "from_draft": False, "speculation": figures}
        route.fulfill(body=f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n")

    page.route("**/completions", answer)
