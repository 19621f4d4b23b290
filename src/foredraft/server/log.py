"""Writes a line on standard error for each request that is answered or refused. No line holds a request's text."""

import atexit
import os
import queue
import re
import threading
import time
from contextlib import suppress
from functools import cache

from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.data.printable import printable
from foredraft.results import Result

NOTES = "foredraft.notes"
"""The key, in the scope of a request, of the list of what its line will say."""

_MOST_WAITING_LINES = 1024
_EXIT_SECONDS = 1.0
# An error may quote the request, or give the words of a template or a grammar's compiler, but only after one of these.
_BEFORE_QUOTATION = re.compile(r"""(?:[^"'(:;`]|(?<=\w)'(?=\w))*""")


class LogMiddleware:
    def __init__(self, app: ASGIApp, model: str) -> None:
        self._app, self._model = app, model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        notes: list[str] = []
        try:
            await self._app({**scope, NOTES: notes}, receive, send)
        finally:
            if notes:
                log(" | ".join(filter(None, [f"{scope['method']} {scope['path']:.80}", self._model, *notes])))


def refusal_note(status: int, message: str, code: str | None) -> str:
    reason = _BEFORE_QUOTATION.match(message)
    return (
        f"{'refused' if status < 500 else 'failed'} with {status}: {reason[0].strip(' .') if reason else '':.200}"
        + (f" ({code})" if code else "")
    )


def result_notes(results: list[Result], seconds: float) -> list[str]:
    """`seconds` is the time from the request's arrival to its first token."""
    prompts = [result.stats for result in results if result.index == 0]
    read, reused = sum(each.prompt_tokens for each in prompts), sum(each.cached_tokens for each in prompts)
    tokens, decoding = sum(len(each.token_ids) for each in results), max(each.stats.decode_seconds for each in results)
    prefill = max((each.prefill_seconds for each in prompts), default=0)
    accepted, drafted = sum(each.stats.accepted for each in results), sum(each.stats.drafted for each in results)
    return [
        f"prompt {read} tokens ({reused} reused)" + (f" at {(read - reused) / prefill:.0f}/s" if prefill else ""),
        f"first token in {seconds:.2f} s",
        f"reply {tokens} tokens" + (f" at {(tokens - len(results)) / decoding:.1f}/s" if decoding else ""),
        f"{accepted} of {drafted} draft tokens accepted" if drafted else "",
    ]


def log(line: str) -> None:
    """This never waits. If nobody reads standard error, lines are dropped and the server goes on."""
    with suppress(queue.Full):
        _lines().put_nowait(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(' '.join(line.splitlines()))}\n")


@cache
def _lines() -> queue.Queue[str]:
    lines: queue.Queue[str] = queue.Queue(_MOST_WAITING_LINES)

    def write() -> None:
        while True:
            with suppress(OSError):
                os.write(2, lines.get().encode(errors="backslashreplace"))
            lines.task_done()

    @atexit.register
    def flush() -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)

    threading.Thread(target=write, name="foredraft-log", daemon=True).start()
    return lines
