"""Ctrl-C at every line that a call runs, and forks."""

import os
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from engines import assert_idle, engine_of, greedy, outcome

import foredraft
from foredraft import LLM, ForedraftError
from foredraft.engine import interrupts

SOURCE = str(Path(foredraft.__file__).parent)
OTHER = greedy(12, temperature=1, seed=1, logprobs=1, repetition_penalty=1.2, stop=["never"])


@contextmanager
def tracing(on_line):
    def trace(frame, event, _):
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def beside_a_stream(llm, on_line):
    """Make a traced call while a stream is open. Return whether it was interrupted, and what the stream gave."""
    stream, interrupted = llm.stream("other", OTHER), False
    pieces = [next(stream)]
    try:
        with tracing(on_line):
            llm.generate("mine", greedy(2))
    except KeyboardInterrupt:
        interrupted = True
    pieces += stream
    return interrupted, ("".join(piece.text for piece in pieces), outcome(pieces[-1].result))


def press():
    signal.raise_signal(signal.SIGINT)


def press_twice_at(place):
    def on_line(here):
        nonlocal place
        if here == place:
            place = None
            press()
            press()

    return on_line


def test_ctrl_c_at_any_line_harms_no_other_request(target):
    with LLM(target, method="tree", draft=target, draft_tokens=2, threads=1, cache_tokens=128) as llm:
        places, stopped = {}, 0
        beside_a_stream(llm, places.get)  # Some lines run only in the first call.
        _, expected = beside_a_stream(llm, places.setdefault)
        for place in places:
            interrupted, other = beside_a_stream(llm, press_twice_at(place))
            assert other == expected, place
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, place
            assert_idle(llm)
            stopped += interrupted
        assert stopped > 0.9 * len(places) > 500


def test_a_later_ctrl_c_stops_a_pass_that_hangs(target, monkeypatch):
    with LLM(target, method="plain") as llm:
        [expected] = llm.generate("a", greedy(9))
        with monkeypatch.context() as patch:
            patch.setattr(interrupts, "PATIENCE_SECONDS", 0)
            patch.setattr(engine_of(llm).target, "forward", lambda _: (press(), press(), pytest.fail("It went on.")))
            with pytest.raises(KeyboardInterrupt):
                llm.generate("a", greedy(9))
        assert outcome(llm.generate("a", greedy(9))[0]) == outcome(expected)


def test_an_interrupted_reply_leaves_its_prompt_in_the_prefix_cache(target, monkeypatch):
    with LLM(target, method="plain") as llm:
        decoder = engine_of(llm).target
        forward = decoder.forward
        with monkeypatch.context() as patch:
            patch.setattr(decoder, "forward", lambda rows: (press(), forward(rows))[1])
            with pytest.raises(KeyboardInterrupt):
                llm.generate([list(range(100))], greedy(50))
        assert llm.generate([list(range(101))], greedy(1))[0].stats.cached_tokens >= 96


def in_a_fork(action):
    """What `action` returns or raises in a child process. A child that hangs is ended by its alarm."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            os.write(writer, repr(action()).encode())
        except ForedraftError as error:
            os.write(writer, str(error).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        said = pipe.read()
    os.waitpid(child, 0)
    return said


@pytest.mark.parametrize("method", ["tree", "minedraft"])
def test_a_fork_works_when_idle_and_is_an_error_during_another_threads_step(target, monkeypatch, method):
    with LLM(target, method=method, draft=target, draft_tokens=2, threads=2) as llm:

        def tokens():
            return [result.token_ids for result in llm.generate(["a", "b"], greedy(8))]

        expected = repr(tokens())
        assert in_a_fork(tokens) == expected

        inside, forked, forward = threading.Event(), threading.Event(), engine_of(llm).target.forward
        monkeypatch.setattr(
            engine_of(llm).target, "forward", lambda rows: (inside.set(), forked.wait(), forward(rows))[2]
        )
        (thread := threading.Thread(target=tokens)).start()
        inside.wait()
        said = in_a_fork(tokens)
        forked.set()
        thread.join()
        assert "make a new LLM" in said
