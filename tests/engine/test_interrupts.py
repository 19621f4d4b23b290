"""Exceptions from signal handlers, at every line that a call runs and at random moments; and forks."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from engines import assert_idle, engine_of, greedy, outcome

import foredraft
from foredraft import LLM, ForedraftError, StructuredOutputsParams
from foredraft.sampling.structured.vetter import Vetter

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
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupt_at(place):
    def on_line(here):
        if here == place:
            raise KeyboardInterrupt

    return on_line


def test_ctrl_c_at_any_line_harms_no_other_request(target):
    with LLM(target, method="tree", draft=target, draft_tokens=2, threads=1, cache_tokens=128) as llm:
        places, stopped = {}, 0
        beside_a_stream(llm, places.get)  # Some lines run only in the first call.
        _, expected = beside_a_stream(llm, places.setdefault)
        for place in places:
            interrupted, other = beside_a_stream(llm, interrupt_at(place))
            assert other == expected, place
            assert_idle(llm)
            stopped += interrupted
        assert stopped > 0.9 * len(places) > 150


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
def test_a_time_limit_at_any_moment_harms_no_other_request(target, error):
    def time_is_up(*_):
        if armed:
            raise error

    chance, stopped, armed, main = random.Random(0), 0, False, threading.get_ident()
    previous = signal.signal(signal.SIGUSR1, time_is_up)
    with LLM(target, method="tree", draft=target, draft_tokens=2, threads=1, cache_tokens=128) as llm:
        [expected] = llm.generate("other", OTHER)
        for _ in range(60):
            other = llm.stream("other", OTHER)
            next(other)
            timer = threading.Timer(chance.random() / 300, signal.pthread_kill, [main, signal.SIGUSR1])
            timer.start()
            try:
                armed = True
                llm.generate("mine", greedy(30))
                armed = False
            except error:
                armed, stopped = False, stopped + 1
            timer.join()
            *_, last = other
            assert outcome(last.result) == outcome(expected)
        assert_idle(llm)
    signal.signal(signal.SIGUSR1, previous)
    assert stopped


def test_a_caller_that_is_interrupted_while_compiling_a_grammar_fails_alone(target, monkeypatch):
    vet, compiling = Vetter.vet, threading.Event()

    def interrupted(self, trial):
        monkeypatch.setattr(Vetter, "vet", vet)
        compiling.set()
        time.sleep(0.1)  # The other caller now waits for this one.
        raise TimeoutError

    monkeypatch.setattr(Vetter, "vet", interrupted)
    params = greedy(9, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="yes"))
    with LLM(target, method="plain") as llm, ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: compiling.wait() and llm.generate("b", params))
        with pytest.raises(TimeoutError):
            llm.generate("a", params)
        assert other.result()[0].text == "yes"


def test_ctrl_c_does_not_wait_for_a_pass_that_hangs(target, monkeypatch):
    with LLM(target, method="plain") as llm:
        [expected] = llm.generate("a", greedy(9))
        decoder, released = engine_of(llm).target, threading.Event()
        forward = decoder.forward
        with monkeypatch.context() as patch:
            patch.setattr(decoder, "forward", lambda rows: (press(), released.wait(), forward(rows))[2])
            with pytest.raises(KeyboardInterrupt):
                llm.generate("a", greedy(9))
        released.set()
        assert outcome(llm.generate("a", greedy(9))[0]) == outcome(expected)


def test_a_program_that_is_interrupted_in_a_step_exits_cleanly(target):
    program = (
        "import signal, sys, foredraft; llm = foredraft.LLM(sys.argv[1], method='plain');"
        "signal.signal(signal.SIGALRM, lambda *_: sys.exit(3)); signal.setitimer(signal.ITIMER_REAL, 0.1);"
        "llm.generate(['a'] * 200, foredraft.SamplingParams(ignore_eos=True))"
    )
    ended = subprocess.run([sys.executable, "-c", program, target], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (3, b"")


def test_an_interrupted_reply_leaves_its_prompt_in_the_prefix_cache(target, monkeypatch):
    with LLM(target, method="plain") as llm:
        decoder = engine_of(llm).target
        forward = decoder.forward
        with monkeypatch.context() as patch:
            patch.setattr(decoder, "forward", lambda rows: (patch.undo(), press(), forward(rows))[2])
            with pytest.raises(KeyboardInterrupt):
                llm.generate([list(range(100))], greedy(400))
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
