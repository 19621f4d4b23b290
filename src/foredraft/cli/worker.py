"""The process in which `foredraft serve` runs one of several models. `server/worker.py` has the other end of its pipes.

It imports what it needs and then waits, so that a request does not. It ends when its standard input does.
"""

import json
import os
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from foredraft.checkpoints import hub
from foredraft.cli import run
from foredraft.cli.config import read_config
from foredraft.cli.options import ModelLoader
from foredraft.cli.terminal import configure_output, notify
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.runtime.cards import model_card, with_capabilities
from foredraft.runtime.core import Runtime
from foredraft.runtime.plan import CrowdedError
from foredraft.server import local
from foredraft.server.app import make_app
from foredraft.server.settings import ANY_NAME, ServerSettings


class Link:
    def __init__(self) -> None:
        self._answers = open(os.dup(1), "w", buffering=1)  # noqa: SIM115
        os.dup2(2, 1)  # A user's drafter may print.
        self.order = self._receive()

    def describe(self) -> None:
        config, cards = read_config(), {}
        for name in self.order["describe"]:
            with suppress(ForedraftError, OSError):
                cards[name] = with_capabilities(model_card(ModelSource(config.target(name))))
        self._send(cards=cards)

    def serve(self, model: ModelLoader, settings: ServerSettings) -> None:
        """The server in front has checked keys and origins, and nobody else can reach this one's folder."""
        names = [self.order["name"], ANY_NAME]
        settings = replace(settings, names=names, api_key=None, allowed_origins=(), drain_seconds=0)
        try:
            runtime = self._load(model)
        except ForedraftError as error:
            notify(f"error: {error}")
            return self._send(error=str(error))
        with runtime, tempfile.TemporaryDirectory(prefix="foredraft-") as folder, socket.socket(socket.AF_UNIX) as own:
            own.bind(path := os.path.join(folder, "socket"))
            app = make_app(runtime, settings, is_awaited=True)

            def announce() -> None:
                threading.Thread(target=_end_with_input, daemon=True).start()
                self._send(socket=path, planned_bytes=runtime.planned_bytes, facts=app.state.service.facts)

            local.run(app, settings, own, announce)

    def _load(self, model: ModelLoader) -> Runtime:
        while True:
            surroundings = replace(model.surroundings, promised_bytes=self.order["promised_bytes"])
            try:
                return replace(model, surroundings=surroundings).load()
            except CrowdedError:
                self._send(crowded=True)
                self.order = self._receive()

    def _receive(self) -> dict[str, Any]:
        return dict(json.loads(sys.stdin.readline() or sys.exit()))

    def _send(self, **answer: object) -> None:
        try:
            print(json.dumps(answer), file=self._answers)
        except BrokenPipeError:
            signal.raise_signal(signal.SIGTERM)


def _end_with_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    configure_output()
    link = Link()
    with hub.offline():
        if "describe" in link.order:
            link.describe()
        else:
            run(["serve", f"--model={link.order['name']}", *link.order["arguments"]], link)


if __name__ == "__main__":
    main()
