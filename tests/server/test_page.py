"""The page, in headless Chromium. FOREDRAFT_SCREENSHOTS names a folder to keep its pictures in."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import HELLO, serving

from foredraft import LLM, SamplingParams

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<img src=x onerror=\"document.title='hacked'\"><b>bold</b>"

pytestmark = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=QUIET)


@pytest.fixture
def page(browser, request):
    page, errors, hosts = browser.new_page(), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda sent: hosts.add(sent.url.split(":")[1]))
    yield page
    if folder := os.environ.get("FOREDRAFT_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{request.node.name}.png")
    page.close()
    assert (errors, hosts) == ([], {"//127.0.0.1"})


def ask(page, text, button="Send", tokens=30):
    page.get_by_label("Seed").fill("1")
    page.get_by_label("Most tokens").fill(str(tokens))
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name=button).click()


def test_a_chat_shows_the_reply_with_its_drafts_and_speed(server, library, page):
    page.goto(server.url)
    expect(page.locator("option")).to_have_text(["tree", "smc", "plain"])
    chat, params = list(HELLO), SamplingParams(seed=1, max_tokens=30, temperature=0.7)
    for turn in range(2):
        [result] = library.chat(chat, params)
        ask(page, "Hello")
        expect(page.locator(".figures").nth(turn)).to_contain_text("draft tokens accepted · exact")
        assert page.locator(".content").nth(turn).text_content() == result.text
        chat += [{"role": "assistant", "content": result.text}, *HELLO]
    expect(page.locator(".figures").first).to_contain_text("tokens/s")
    expect(page.locator(".content .draft").first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_a_race_compares_the_speed_and_the_text(server, page):
    page.goto(server.url)
    with page.expect_request("**/completions") as sent:
        ask(page, "Hello", "Race plain")
    assert sent.value.post_data_json["lookup_memory"] is False
    expect(page.locator(".verdict")).to_contain_text("the speed of plain, with the same text")
    expect(page.locator(".reply h2")).to_have_text(["tree", "plain"])
    expect(page.locator(".reply").last.locator(".draft")).to_have_count(0)
    page.get_by_label("Method").select_option("smc")
    ask(page, "Again")
    expect(page.locator(".figures").last).to_contain_text("approximate")


def test_markup_stays_text(server, page):
    def dictate(route):
        route.continue_(post_data=route.request.post_data_json | {"guided_choice": [MARKUP]})

    page.route("**/completions", dictate)
    page.goto(server.url)
    ask(page, MARKUP, tokens=100)
    expect(page.locator(".content, .question")).to_have_text([MARKUP, MARKUP])
    assert (page.locator("main img, main b").count(), page.title()) == (0, "foredraft")


def test_a_key_is_asked_for_and_a_refusal_loses_nothing(target, page):
    with serving(LLM(target, method="plain"), api_key="secret") as served:
        page.goto(served.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_role("button", name="Use it").click()
        expect(page.locator("#model")).to_have_text("tiny")
        ask(page, "a" * 600)
        expect(page.get_by_role("alert")).to_contain_text("the context holds 512")
        expect(page.get_by_label("Message")).to_have_value("a" * 600)


def test_stop_ends_the_request(long_model, page):
    with serving(LLM(long_model, method="plain", threads=1, cache_tokens=1 << 17)) as served:
        page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | {"ignore_eos": True}))
        page.goto(served.url)
        ask(page, "Hello", tokens=100_000)
        expect(page.locator(".content")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        served.wait_until_idle()
        assert served.metric("requests_total", outcome="dropped") == 1
