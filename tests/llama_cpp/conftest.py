"""`make test-gguf` runs this suite, which checks GGUF files and chat formats against llama.cpp's own source."""

import json
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest


@pytest.fixture(scope="session")
def llama_source():
    return Path(os.environ["LLAMA_SOURCE"])


@pytest.fixture(scope="session")
def convert(llama_source, tmp_path_factory):
    command, log = [sys.executable, Path(__file__).with_name("convert.py")], tmp_path_factory.mktemp("convert") / "log"
    environment = os.environ | {"PYTHONPATH": str(llama_source)}

    def run(folder, *flags, name="model"):
        path = folder.parent / f"{folder.name}-{name}.gguf"
        arguments = [str(folder), "--outfile", str(path), "--outtype", "f32", *flags]
        print(json.dumps(arguments), file=converter.stdin, flush=True)
        assert converter.stdout.readline() == "0\n", log.read_text()[-2000:]
        return path

    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, stderr=errors, text=True) as converter,
    ):
        yield run
