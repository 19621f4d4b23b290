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


def test_undo_takes_a_turn_back_and_retry_answers_it_again(chat, transcript):
    status, out, _ = chat(b"one\ntwo\n/undo\nthree\n/retry\n")
    first, third = transcript("one"), transcript("one", "three").removeprefix(transcript("one"))
    assert (status, out) == (0, transcript("one", "two") + third * 2)
    assert chat(b"one\n/retry\nthree\n").out == first * 2 + third


def test_a_file_that_is_read_goes_before_the_next_message(chat, transcript, tmp_path):
    (tmp_path / "my notes.txt").write_text("a\r\nb\r\n", "utf-16")
    assert chat(f"/read '{tmp_path}/my notes.txt'\nWhy?\n".encode()).out == transcript("my notes.txt:\n\na\nb\n\nWhy?")


def test_a_saved_conversation_goes_on_with_its_system_message(chat, transcript, tmp_path):
    chat(f"one\n/save {tmp_path}/a.json\n".encode())
    out = chat(f"/system Another.\n/load {tmp_path}/a.json\ntwo\n".encode()).out
    assert transcript("one") + out == transcript("one", "two")
    assert chat(b"/system Another.\none\n").out != transcript("one")


@pytest.mark.parametrize("content", ["notes", "[]", '{"format": 1, "messages": [{"role": "user", "content": 1}]}'])
def test_another_file_is_neither_loaded_nor_overwritten(chat, tmp_path, content):
    (path := tmp_path / "a.json").write_text(content)
    assert chat(f"/load {path}\n/save {path}\n".encode()).err.count("not a saved conversation") == 2
    assert path.read_text() == content


def test_saving_keeps_a_chat_private_and_a_failure_does_not_end_it(chat, transcript, tmp_path):
    (tmp_path / "link").symlink_to(saved := tmp_path / "a.json")
    (tmp_path / "bad").write_text('{"format": 1, "messages": [{"role": "system", "content": "\\ud800"}]}')
    (tmp_path / "more").write_text('{"format": 1, "messages": [], "title": "Mine"}')
    failing = [
        f"/save {tmp_path}/{'n' * 300}",
        f"/load {tmp_path}/bad",
        f"/save {tmp_path}/more",
        "/save a\0",
        "/reset it",
    ]
    _, out, err = chat("\n".join(["one", f"/save {saved}", *failing, "two", f"/save {tmp_path}/link"]).encode())
    assert (out, err.count("error: ")) == (transcript("one", "two"), len(failing))
    assert (saved.stat().st_mode & 0o777, '"two"' in saved.read_text()) == (0o600, True)


def test_a_full_context_drops_the_oldest_turns_and_says_so(chat, transcript):
    turns = [letter * 150 for letter in "abc"]
    status, out, err = chat("\n".join(turns).encode())
    assert (status, err.count("no longer sees the oldest 1 turn")) == (0, 1)
    assert out.startswith(transcript(*turns[:2]))
