import io
import sys
from typing import NamedTuple

import pytest
from tiny import save_tiny_model

from foredraft import LLM
from foredraft.cli import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def cli_model(tmp_path_factory):
    """A tiny model whose context is too long to fill while a test waits."""
    return save_tiny_model(tmp_path_factory.mktemp("cli-model"), max_position_embeddings=32768)


@pytest.fixture(scope="module")
def library(cli_model):
    """The same model through the Python interface, to say what a command should write."""
    with LLM(cli_model, method="plain", max_context=512) as llm:
        yield llm


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command line in this process, with `stdin` as the bytes of a pipe."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        capsys.readouterr()
        return Outcome(run([str(argument) for argument in arguments]), *capsys.readouterr())

    return call
