"""Runs a contender in a child process, so that its threads and its peak memory are its own."""

import os
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from foredraft.bench.contender import Attempt, RefusedError, Sampling
from foredraft.data.printable import protect_terminal
from foredraft.data.prompts import Prompt
from foredraft.errors import ForedraftError


class Worker:
    """A `Contender` that forwards each call to the contender that `load` builds in the child process."""

    def __init__(self, name: str, environment: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.description: dict[str, object] = {}
        self._connection, child = Pipe()
        with child:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child.fileno())],
                pass_fds=[child.fileno()],
                env={**os.environ, **(environment or {})},
                stdin=subprocess.PIPE,
                stdout=2,  # What a library prints goes to standard error, away from the results.
                process_group=0,  # The terminal's Ctrl-C reaches only the parent, which then ends the child.
            )

    def load(self, factory: str, *arguments: object) -> None:
        """Build the contender in the child, from a class named as "module:Class"."""
        self.description = self.call(factory, *arguments)

    def refusals(self, prompts: Sequence[Prompt], max_tokens: int) -> dict[int, str]:
        return {index: f"{self.name}: {why}" for index, why in self.call("refusals", prompts, max_tokens).items()}

    def attempt(self, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> Attempt:
        attempt: Attempt = self.call("attempt", prompts, delays, sampling)
        return attempt

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the contender, and return its result or raise its error."""
        try:
            self._connection.send((method, arguments))
            result = self._connection.recv()
        except (EOFError, OSError):
            raise ForedraftError(
                f"the process of {self.name} ended with status {self.process.wait()}; "
                "if memory ran out, compare fewer methods at a time"
            ) from None
        if isinstance(result, ForedraftError):
            raise type(result)(f"{self.name}: {result}")
        return result

    def close(self) -> None:
        with self._connection, self.process:
            self.process.kill()


def _exit_with_parent() -> None:
    """Standard input closes when the parent ends, however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    contender = None
    while True:
        name, arguments = connection.recv()
        try:
            if contender is None:
                contender = pkgutil.resolve_name(name)(*arguments)
                connection.send(contender.description)
            else:
                connection.send(getattr(contender, name)(*arguments))
        except ForedraftError as error:
            connection.send(error if isinstance(error, RefusedError) else ForedraftError(str(error)))


if __name__ == "__main__":
    protect_terminal()
    with suppress(EOFError, ConnectionError):  # The parent has ended.
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
