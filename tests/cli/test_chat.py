import re

import pytest

from foredraft import SamplingParams

SYSTEM = "Answer every question in as few words as you can."


@pytest.fixture
def chat(command, cli_model):
    common = ["--model", cli_model, "--method", "lookup", "--max-context", 512, "--temperature", 0, "--max-tokens", 12]
    return lambda stdin: command("chat", *common, "--system", SYSTEM, stdin=stdin)


@pytest.fixture
def transcript(library):
    def play(*turns):
        messages = [{"role": "system", "content": SYSTEM}]
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            (result,) = library.chat(messages, SamplingParams(temperature=0, max_tokens=12))
            messages.append({"role": "assistant", "content": result.text})
        return "".join(message["content"] + "\n" for message in messages if message["role"] == "assistant")

    return play


def test_a_turn_sees_those_before_and_reuses_their_cache(chat, transcript):
    status, out, err = chat(b"\xef\xbb\xbfone\r\n\r\ntwo")
    assert (status, out) == (0, transcript("one", "two"))
    first, second = map(int, re.findall(r"\((\d+) reused\)", err))
    assert first == 0 < second


def test_reset_keeps_the_system_message_and_exit_leaves(chat, transcript):
    status, out, _ = chat(b"one\n/reset\ntwo\n/exit\nthree\n")
    assert (status, out) == (0, transcript("one") + transcript("two"))


@pytest.mark.parametrize("bad", [b"x" * 600, b"caf\xe9\xff"], ids=["too long", "not UTF-8"])
def test_a_refused_message_is_left_out_and_the_chat_goes_on(chat, transcript, bad):
    status, out, err = chat(b"one\n" + bad + b"\ntwo\n")
    assert (status, out, err.count("error: ")) == (1, transcript("one", "two"), 1)
