"""Chatting and racing on the page."""

import pytest
from browsing import add_to_requests, answer_with, ask, button, needs_browser, sent_messages, setting
from playwright.sync_api import expect
from scripts import Script, save_model_with_markers
from serving import HELLO, command, serving

from foredraft import LLM, SamplingParams

pytestmark = needs_browser


def test_a_chat_shows_the_reply_with_its_drafts_speed_and_seed(server, library, page):
    page.goto(server.url)
    expect(page.locator("option")).to_have_text(["tree", "smc", "plain"])
    setting(page, "System prompt").fill("Be brief.")
    setting(page, "Temperature").fill("0.7")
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


def test_smc_is_asked_for_and_its_reply_is_marked_as_approximate(server, page):
    page.goto(server.url)
    setting(page, "Method").select_option("smc")
    with page.expect_request("**/completions") as sent:
        ask(page, "Hello", "Race plain")
    assert sent.value.post_data_json["smc"] is True
    expect(page.locator(".figures")).to_contain_text(["approximate", "exact"])
    expect(page.locator(".reply h2")).to_have_text(["smc", "plain"])


def test_a_race_says_when_the_texts_differ(server, page):
    answer_with(page, "One text", "Two texts")
    page.goto(server.url)
    ask(page, "Hello", "Race plain")
    expect(page.locator(".verdict")).to_have_text("tree ran at 1.00x the speed of plain, with another text.")
    assert sent_messages(page, "Again")[1] == {"role": "assistant", "content": "One text"}


def test_reasoning_has_a_panel_of_its_own_and_is_not_sent_back(tmp_path, monkeypatch, page):
    template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    template += "{{ '<think></think>' if enable_thinking is false }}"
    llm = LLM(save_model_with_markers(tmp_path, template), method="plain", threads=1)
    Script(monkeypatch, llm).say("<think>Is it <b>**2**</b>?</think>It is 2.", "Yes.")
    with serving(llm) as served:
        page.goto(served.url)
        ask(page, "Hello", tokens=100)
        expect(page.locator(".content")).to_have_text("It is 2.")
        expect(page.locator(".reasoning")).to_be_hidden()
        page.get_by_text("Reasoning").click()
        expect(page.locator(".reasoning")).to_be_visible()
        expect(page.locator(".reasoning")).to_have_text("Is it <b>**2**</b>?")
        assert sent_messages(page, "Sure?")[1] == {"role": "assistant", "content": "It is 2."}
        expect(page.locator(".content").last).to_have_text("Yes.")
        expect(page.locator("details").last).to_be_hidden()


def test_the_page_sets_no_length_or_temperature_of_its_own(server, page):
    answer_with(page, "Hi")
    page.goto(server.url)
    with page.expect_request("**/completions") as sent:
        page.get_by_label("Message").press_sequentially("Hello\n")
    assert sent.value.post_data_json.keys().isdisjoint({"max_tokens", "temperature"})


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


@pytest.mark.slow
def test_a_full_conversation_says_so_and_offers_a_way_on(server, page):
    add_to_requests(page, guided_choice=["b" * 29])
    page.goto(server.url)
    ask(page, "a" * 600)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 512")
    ask(page, "a" * 460)
    expect(page.locator(".figures")).to_contain_text("exact")
    ask(page, "a" * 600)
    expect(page.get_by_role("alert")).to_contain_text("too long for the model even by itself")
    ask(page, "Ok")
    expect(page.get_by_role("alert")).to_contain_text("The conversation is full")
    button(page, "Leave out").click()
    expect(page.locator(".content")).to_have_text(["b" * 29] * 2)
    expect(page.locator(".about").first).to_contain_text("no longer shown to the model")


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_one_of_several_models_can_be_chosen(target, stranger, page):
    with command(None, target, stranger, "--threads", 1) as several:
        page.goto(several.url)
        page.get_by_label("Model", exact=True).select_option(str(stranger))
        ask(page, "Hello")
        expect(page.locator(".figures")).to_contain_text("tokens/s")
        assert [each["name"] for each in several.http.get("/api/ps").json()["models"]] == [str(stranger)]
