"""Nothing that is typed or answered on the page is lost."""

import json

import pytest
from browsing import answer_with, ask, button, needs_browser, sent_messages, setting
from playwright.sync_api import expect

FILL_STORAGE = """() => {
    for (let size = 1 << 22, count = 0; size; ) {
        try { localStorage.setItem(`other-${count++}`, "x".repeat(size)); } catch { size >>= 1; }
    }
}"""

pytestmark = [needs_browser, pytest.mark.slow]


@pytest.fixture
def new_tab(server, context):
    """The replies in all tabs are A1, A2 and so on."""
    answer_with(context, *(f"A{number}" for number in range(1, 9)))

    def open_tab():
        (tab := context.new_page()).goto(server.url)
        return tab

    return open_tab


def say(tab, text):
    tab.get_by_label("Message").fill(text)
    tab.keyboard.press("Enter")
    expect(tab.locator(".question").last).to_have_text(text)
    expect(button(tab, "Retry")).to_be_visible()


def expect_chat(tab, texts, message=""):
    expect(tab.locator(".question, .content")).to_have_text(texts)
    expect(tab.get_by_label("Message")).to_have_value(message)


def open_chat(tab, index, of):
    button(tab, "Chats").click()
    expect(tab.locator(".opener")).to_have_count(of)
    tab.locator(".opener").nth(index).click()


def leave(tab):
    """Unlike `close` alone, this waits for what the page does on its way out."""
    tab.goto("about:blank")
    tab.close()


def test_an_older_tab_that_is_closed_last_takes_nothing_away(new_tab):
    say(older := new_tab(), "Q1")
    say(newer := new_tab(), "Q2")
    leave(newer)
    leave(older)
    open_chat(tab := new_tab(), 0, of=1)
    expect_chat(tab, ["Q1", "A1", "Q2", "A2"])


def test_tabs_that_go_different_ways_each_keep_their_own(new_tab):
    say(first := new_tab(), "Q1")
    first.get_by_label("Message").fill("Unsent")
    second, third = new_tab(), new_tab()
    say(second, "Q2")
    say(third, "Q3")
    second.reload()
    expect_chat(second, ["Q1", "A1", "Q2", "A2"])
    for tab in (third, first, second):
        leave(tab)
    expect_chat(tab := new_tab(), ["Q1", "A1", "Q3", "A3"])
    button(tab, "Chats").click()
    expect(tab.locator(".opener small")).to_contain_text(["2 turns", "2 turns", "unsent text"])
    expect(tab.locator(".last-answer")).to_have_text(["A3", "A2", "A1"])
    tab.locator(".opener").last.click()
    expect_chat(tab, ["Q1", "A1"], "Unsent")


def test_undo_outlives_a_refusal_a_reload_and_a_double_click(new_tab):
    tab = new_tab()
    for question in ("Q1", "Q2"):
        say(tab, question)
        button(tab, "New chat").dblclick()
    tab.route("**/completions", lambda route: route.fulfill(status=429, json={"error": {"message": "Busy."}}))
    ask(tab, "Q3")
    expect(tab.get_by_role("alert")).to_have_text("Busy.")
    expect(button(tab, "Undo")).to_be_visible()
    tab.reload()
    button(tab, "Undo").dblclick()
    expect_chat(tab, ["Q2", "A2"], "Q3")
    button(tab, "Retry").click()
    expect(tab.get_by_role("alert")).to_have_text("Busy.")
    expect_chat(tab, ["Q2", "A2"], "Q3")
    open_chat(tab, 1, of=2)
    expect_chat(tab, ["Q1", "A1"])


@pytest.mark.parametrize("route", ["**/models", "**/completions"])
def test_a_tab_that_is_closed_while_the_server_hangs_keeps_its_question_and_its_old_answer(new_tab, route):
    def close_during(tab, action):
        tab.route(route, lambda _: None)
        with tab.expect_request(route):
            action(tab)
        tab.close()
        return new_tab()

    say(tab := new_tab(), "Q1")
    tab = close_during(tab, lambda tab: button(tab, "Retry").click())
    button(tab, "Undo").click()
    expect_chat(tab, ["Q1", "A1"])
    tab = close_during(tab, lambda tab: ask(tab, "Q2"))
    expect_chat(tab, ["Q1", "A1", "Q2", ""])
    expect(tab.locator(".figures").last).to_have_text("Cut off")


def test_a_full_storage_is_said_and_deleting_makes_room(new_tab):
    say(tab := new_tab(), long := "Q1" * 1000)
    button(tab, "New chat").click()
    tab.evaluate(FILL_STORAGE)
    foreign = tab.evaluate("Object.keys(localStorage).filter(key => key.startsWith('other')).sort()")
    say(tab, "Q2")
    dialogs = []
    tab.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
    tab.reload()
    expect(tab.get_by_text("storage is full")).to_be_visible()
    expect_chat(tab, ["Q2", "A2"])
    button(tab, "Chats").click()
    button(tab.get_by_role("listitem").filter(has_text=long[:20]), "Delete").click()
    expect(tab.get_by_text("storage is full")).to_be_hidden()
    assert dialogs == ["beforeunload", "confirm"]
    assert tab.evaluate("Object.keys(localStorage).filter(key => key.startsWith('other')).sort()") == foreign
    open_chat(tab := new_tab(), 0, of=1)
    expect_chat(tab, ["Q2", "A2"])


def test_the_page_works_with_its_storage_blocked(new_tab, context):
    for name in ("localStorage", "sessionStorage"):
        context.add_init_script(f"Object.defineProperty(window, '{name}', {{ get() {{ throw new Error(); }} }})")
    say(tab := new_tab(), "Q1")
    expect(tab.get_by_text("full or blocked")).to_be_visible()
    button(tab, "New chat").click()
    button(tab, "Undo").click()
    expect_chat(tab, ["Q1", "A1"])


def test_values_that_cannot_be_read_are_left_as_they_are(new_tab):
    fields = {"message": "", "system": ""}
    stored = {
        "foredraft-page": json.dumps({"format": 99, "turns": [], "fields": fields}),
        "foredraft-page:damaged": json.dumps({"format": 2, "turns": [{"question": "Q"}], "fields": fields}),
        "foredraft-page:cut": '{"format": 2, "tu',
        "another-program": "its own",
    }
    tab = new_tab()
    stored[tab.evaluate("Object.keys(localStorage)[0]")] = '{"format": 3}'  # A later version took this tab's key.
    tab.evaluate("stored => Object.assign(localStorage, stored)", stored)
    say(tab, "Q1")
    button(tab, "New chat").click()
    tab.reload()
    expect(tab.get_by_role("alert")).to_contain_text("damaged or from a later version")
    button(tab, "Undo").click()
    expect_chat(tab, ["Q1", "A1"])
    assert tab.evaluate("({...localStorage})").items() >= stored.items()


def test_format_1_is_migrated_with_its_undo_and_each_tabs_own_conversation(new_tab):
    def turns(text):
        reply = {"label": "plain", "reasoning": [], "content": [[text, True]], "figures": "", "running": False}
        return [{"question": "Q", "seed": 1, "replies": [reply]}]

    fields = {"message": "Unsent", "system": "Be brief.", "method": "plain", "tokens": "5"}
    shared = {"format": 1, "turns": turns("Shared"), "replaced": None, "fields": fields}
    own = shared | {"turns": turns("Retried"), "replaced": turns("First")}
    tab = new_tab()
    for storage, value in (("localStorage", shared), ("sessionStorage", own)):
        tab.evaluate(f"value => {storage}.setItem('foredraft-page', value)", json.dumps(value))
    for _ in range(2):
        tab.reload()
        expect_chat(tab, ["Q", "Retried"], "Unsent")
    for label, value in (("System prompt", "Be brief."), ("Most tokens", "5"), ("Method", "plain")):
        expect(tab.get_by_label(label)).to_have_value(value)
    button(tab, "Undo").click()
    open_chat(tab, 2, of=3)
    expect_chat(tab, ["Q", "Shared"], "Unsent")
    open_chat(tab, 1, of=3)
    expect_chat(tab, ["Q", "First"], "Unsent")
    assert tab.evaluate("[localStorage, sessionStorage].map(each => each.getItem('foredraft-page'))") == [None, None]


def test_a_send_that_fails_keeps_its_text_and_what_was_typed_since(server, page):
    held = []
    page.route("**/completions", lambda route: held.append(route))
    page.goto(server.url)
    sent_messages(page, "First")
    page.get_by_label("Message").fill("Second")
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("First\n\nSecond")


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
        expect(button(page, "Undo")).to_be_enabled()
        assert page.locator(".turn").all_text_contents() != [first]
        press("Undo")
        expect(page.locator(".turn")).to_have_text(first)
