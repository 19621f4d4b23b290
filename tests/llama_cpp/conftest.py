"""`make test-gguf` runs this suite, which checks GGUF files and chat formats against llama.cpp's own source."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def llama_source():
    return Path(os.environ["LLAMA_SOURCE"])


@pytest.fixture(scope="session")
def convert(llama_source):
    environment = os.environ | {"PYTHONPATH": str(llama_source)}

    def run(folder, *flags, name="model"):
        path = folder.parent / f"{folder.name}-{name}.gguf"
        arguments = [Path(__file__).with_name("convert.py"), folder, "--outfile", path, "--outtype", "f32", *flags]
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return path

    return run
