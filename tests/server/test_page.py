"""The page, in headless Chromium. FOREDRAFT_SCREENSHOTS names a folder to keep its pictures in."""

import os
from pathlib import Path

import pytest
from browsing import ask, button, needs_browser, open_browser, setting
from playwright.sync_api import expect
from serving import HELLO, command, serving

from foredraft import LLM, SamplingParams

MARKUP = "<img src=x onerror=\"document.title='hacked'\"><b>bold</b>"
MARKDOWN = f"""# Title
**bold** and *slanted*, 2 * 3 * 4, snake_case_name, [a](javascript:alert(1)) ![b](https://example.com/a.png)

1. outer
   - inner

```python
a = '*b*' {"c" * 60}
```
| A | B |
|---|---|
| 1 | 2 |

> quoted"""

pytestmark = needs_browser
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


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


def sent_messages(page, text):
    with page.expect_request("**/completions") as sent:
        ask(page, text)
    return sent.value.post_data_json["messages"]


def add_to_requests(page, **fields):
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def test_a_chat_shows_the_reply_with_its_drafts_speed_and_seed(server, library, page):
    page.goto(server.url)
    expect(page.locator("option")).to_have_text(["tree", "smc", "plain"])
    setting(page, "System prompt").fill("Be brief.")
    chat, params = (
        [{"role": "system", "content": "Be brief."}, *HELLO],
        SamplingParams(seed=1, max_tokens=30, temperature=0.7),
    )
    for turn in range(3):
        assert sent_messages(page, "Hello") == chat
        expect(page.locator(".figures").nth(turn)).to_contain_text("draft tokens accepted · exact")
        chat += [{"role": "assistant", "content": library.chat(chat, params)[0].text}, *HELLO]
    expect(page.locator(".figures").first).to_contain_text("tokens/s")
    expect(page.locator(".about").first).to_contain_text("Seed 1")
    expect(page.locator(".content .draft").first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_a_race_compares_the_speed_and_the_text(server, page):
    page.goto(server.url)
    with page.expect_request("**/completions") as sent:
        ask(page, "Hello", "Race plain")
    assert sent.value.post_data_json["lookup_memory"] is False
    expect(page.locator(".verdict")).to_contain_text("the speed of plain, with the same text")
    expect(page.locator(".reply h2")).to_have_text(["tree", "plain"])
    expect(page.locator(".reply").last.locator(".draft")).to_have_count(0)
    setting(page, "Method").select_option("smc")
    ask(page, "Again")
    expect(page.locator(".figures").last).to_contain_text("approximate")


def test_markup_stays_text(server, page):
    add_to_requests(page, guided_choice=[MARKUP])
    page.goto(server.url)
    ask(page, MARKUP, tokens=100)
    expect(page.locator(".content, .question")).to_have_text([MARKUP, MARKUP])
    assert (page.locator("main img, main b").count(), page.title()) == (0, "foredraft")


def test_markdown_is_rendered_with_its_drafts_and_copied_as_it_was_written(server, page):
    add_to_requests(page, guided_choice=[MARKDOWN])
    page.set_viewport_size({"width": 360, "height": 640})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(server.url)
    ask(page, "Hello", tokens=400)
    expect(page.locator(".figures")).to_contain_text("exact")
    shown = {"h3": "Title", "strong": "bold", "em": "slanted", "ol ul li": "inner", "pre": "a = '*b*' " + "c" * 60}
    for selector, text in (shown | {"th:first-child": "A", "td:last-child": "2", "blockquote": "quoted"}).items():
        expect(page.locator(f".content {selector}")).to_have_text(text)
    assert page.locator(".content a").evaluate_all("all => all.map(a => a.href)") == ["https://example.com/a.png"]
    assert all(
        text in page.locator(".content").text_content() for text in ("2 * 3 * 4", "snake_case_name", "(javascript:")
    )
    assert page.locator(".content pre .draft").count() > 0 == page.locator("main img").count()
    assert (
        page.evaluate("[document.documentElement, document.querySelector('main')].map(e => e.scrollWidth)") == [360] * 2
    )
    button(page, "Copy").click()
    expect(page.get_by_role("alert")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == MARKDOWN


def test_a_key_that_is_only_typed_gives_a_true_race(target, page):
    with serving(LLM(target, method="lookup"), api_key="se-cret") as served:
        page.goto(served.url)
        page.get_by_label("API key").fill("se\N{EN DASH}cret")
        ask(page, "Hello", "Race plain")
        expect(page.get_by_role("alert")).to_contain_text("check its dashes")
        page.get_by_label("API key").fill("se-cret")
        button(page, "Race plain").click()
        expect(page.locator(".verdict")).to_contain_text("lookup ran at")
        expect(page.locator(".reply h2")).to_have_text(["lookup", "plain"])


def test_bad_settings_and_an_empty_message_are_named_and_not_sent(server, page):
    page.goto(server.url)
    ask(page, "  \n")
    expect(page.get_by_role("alert")).to_contain_text("The message is empty")
    page.get_by_label("Message").fill("Hello")
    setting(page, "Seed").fill("9007199254740993")
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("A seed is a whole number from 0 to 9007199254740991")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    expect(page.locator(".turn")).to_have_count(0)


def test_a_send_that_fails_keeps_its_text_and_what_was_typed_since(server, page):
    held = []
    page.route("**/completions", lambda route: held.append(route))
    page.goto(server.url)
    sent_messages(page, "First")
    page.get_by_label("Message").fill("Second")
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("First\n\nSecond")


def test_a_full_conversation_says_so_and_offers_a_way_on(server, page):
    add_to_requests(page, guided_choice=["b" * 29])
    page.goto(server.url)
    ask(page, "a" * 600)
    expect(page.get_by_role("alert")).to_contain_text("the context holds 512")
    ask(page, "a" * 460)
    expect(page.locator(".figures")).to_contain_text("exact")
    ask(page, "a" * 600)
    expect(page.get_by_role("alert")).to_contain_text("too long for the model even by itself")
    ask(page, "Ok")
    expect(page.get_by_role("alert")).to_contain_text("The conversation is full")
    button(page, "Leave out").click()
    expect(page.locator(".content")).to_have_text(["b" * 29] * 2)
    expect(page.locator(".about").first).to_contain_text("no longer shown to the model")


def test_a_reload_a_new_chat_and_a_retry_lose_nothing_and_need_no_mouse(server, page):
    def press(name):
        for _ in range(20):
            if page.evaluate("document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
            page.keyboard.press("Shift+Tab")
        pytest.fail(f"The keyboard does not reach {name}")

    page.goto(server.url)
    setting(page, "Method").select_option("plain")
    setting(page, "Most tokens").fill("20")
    page.get_by_label("Message").focus()
    page.keyboard.type("Hello\n")
    expect(button(page, "Retry")).to_be_visible()
    page.keyboard.type("Unsent")
    first = page.locator(".turn").text_content()
    page.reload()
    expect(page.locator(".turn")).to_have_text(first)
    for label, value in (("Message", "Unsent"), ("Most tokens", "20"), ("Method", "plain")):
        expect(page.get_by_label(label)).to_have_value(value)
    for name in ("New chat", "Retry"):
        press(name)
        expect(button(page, "Undo")).to_be_visible()
        assert page.locator(".turn").all_text_contents() != [first]
        press("Undo")
        expect(page.locator(".turn")).to_have_text(first)


def test_stop_ends_the_request_and_moves_no_button(long_model, page):
    with serving(LLM(long_model, method="plain", threads=1, cache_tokens=1 << 17)) as served:
        add_to_requests(page, ignore_eos=True, logit_bias={"32": 100})
        page.goto(served.url)
        ask(page, "Hello", tokens=100_000)
        expect(page.locator(".figures")).to_contain_text("tokens")
        places = [button(page, name).bounding_box() for name in ("Stop", "Send", "New chat")]
        button(page, "Stop").dblclick()
        expect(page.locator(".figures")).to_have_text("Stopped")
        assert [button(page, name).bounding_box() for name in ("Stop", "Send", "New chat")] == places
        served.wait_until_idle()
        assert served.metric("requests_total", outcome="dropped") == 1
        assert sent_messages(page, "Again") == [{"role": "user", "content": "Again"}]  # The reply held only spaces.


def test_a_reply_whose_server_dies_is_kept_and_marked(long_model, page):
    with command(long_model, "--method", "plain", "--threads", 1) as served:
        add_to_requests(page, ignore_eos=True, logit_bias={"122": 100})
        page.goto(served.url)
        ask(page, "Hello", tokens=100_000)
        expect(page.locator(".content")).to_contain_text("zzz")
        served.process.kill()
        expect(page.locator(".figures")).to_have_text("Cut off")
        expect(page.get_by_role("alert")).to_contain_text("was lost")
        expect(page.locator(".content")).to_contain_text("zzz")
