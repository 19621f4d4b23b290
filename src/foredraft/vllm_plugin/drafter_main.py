"""The drafter's process. Its argument is the file descriptor of a pipe, and it exits when the other end closes."""

import contextlib
import logging
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection

from foredraft.errors import ForedraftError
from foredraft.vllm_plugin.loading import load
from foredraft.vllm_plugin.messages import Changes, Drafts, Failure, Job, Ready


def serve(pipe: Connection) -> None:
    """Loads the draft model and then answers messages. Between messages it prefills prompts."""
    draft_model = load(pipe.recv())
    backend = draft_model.backend
    pipe.send(Ready(backend.name))
    while True:
        while not pipe.poll() and draft_model.prefill_chunk():
            pass
        match pipe.recv():
            case Changes(closed, opened, extended):
                for number in closed:
                    draft_model.close(number)
                for number, shared in opened.items():
                    draft_model.open(number, shared=shared)
                for number, tokens in extended.items():
                    draft_model.extend(number, tokens)
            case Job(lengths):
                started, first_runs = time.perf_counter(), backend.first_runs
                drafts = draft_model.draft(lengths)
                pipe.send(Drafts(drafts, time.perf_counter() - started if backend.first_runs == first_runs else None))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # vLLM handles Ctrl-C, and then ends this process.
    logging.basicConfig(format="foredraft's drafter: %(message)s")  # It writes to vLLM's log.
    with Connection(int(sys.argv[1])) as pipe, contextlib.suppress(EOFError, ConnectionError):
        try:
            serve(pipe)
        except (EOFError, ConnectionError):
            raise
        except ForedraftError as error:
            pipe.send(Failure(str(error)))
        except Exception as error:
            traceback.print_exc()
            pipe.send(Failure(repr(error)))


if __name__ == "__main__":
    main()
