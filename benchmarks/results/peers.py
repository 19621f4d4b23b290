"""Starts and stops the peers' servers: on loopback, with two threads, no prefix cache and no usage reports."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.results.suites import DRAFT_SIZE, THREADS, Server, Suite, model_name
from foredraft.bench.settings import PeerSpec
from foredraft.errors import ForedraftError

_HOST = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS = 600, 10
_SHORT_PROMPT_TOKENS = 192
_OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"), "1")
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": _HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A worker process would spin on a core that the next contender needs.
    "KMP_BLOCKTIME": "5",  # vLLM sets these two itself only when it binds its threads.
    "KMP_TPAUSE": "0",
}


class MissingPeerError(Exception):
    """The reason why a peer is left out, as the results page gives it."""


class Launch:
    """The command, environment and version of one server. `options` are the command line's, with the peers' folders."""

    def __init__(self, server: Server, suite: Suite, options: Namespace, port: int) -> None:
        if server.engine in options.without:
            raise MissingPeerError("`--without` named it")
        self.server, self._port, self._environment = server, port, {}
        model, slots = model_name(suite.size), max(suite.prompts)
        if server.engine == "llama.cpp":
            program = _file(options.llama, "llama-server", "LLAMA")
            self._command = [program, *_llama_arguments(server, suite, options.gguf)]
            found = re.search(r"^version: (.+)", _output(program, "--version"), re.MULTILINE)
            self.version = options.llama_version or (found[1] if found else "unknown")
        else:
            self._environment = {"OMP_NUM_THREADS": str(THREADS), **_OFFLINE}
            if server.engine == "vLLM":
                program = _file(options.vllm and options.vllm / "bin", "vllm", "VLLM_VENV")
                flags = f"--dtype bfloat16 --enforce-eager --max-model-len {suite.context} --max-num-seqs {slots}"
                flags += " --no-enable-prefix-caching"
                self._environment |= _VLLM_ENVIRONMENT
                if (openmp := program.parents[1] / "lib/libiomp5.so").exists():  # vLLM advises preloading it.
                    self._environment["LD_PRELOAD"] = openmp
            else:
                program = _file(Path(sys.executable).parent, "transformers", "VENV")
                flags = "--device cpu --dtype bfloat16"
            self._command = [program, "serve", model, *flags.split()]
            ask_version = f"import importlib.metadata as m; print(m.version({program.name!r}))"
            self.version = _output(program.with_name("python"), "-c", ask_version).strip()
        self.spec = PeerSpec(
            server.name, f"http://{_HOST}:{port}/v1", model if server.engine == "transformers" else None
        )

    def facts(self) -> dict[str, object]:
        """Describe the server for suite.json. Each path in its command is cut to the last part."""
        settings = [f"{name}={_shown(value)}" for name, value in self._environment.items()]
        return {
            "engine": self.server.engine,
            "version": self.version,
            "command": " ".join([*settings, *map(_shown, self._command), "--host", _HOST]),
            "speculative": bool(self.server.speculation),
            "batches": self.server.engine != "transformers",
        }

    @contextmanager
    def serving(self, folder: Path) -> Iterator[None]:
        """Start the server with a log in `folder`, wait until it answers, and end its process group afterwards."""
        try:
            socket.create_server((_HOST, self._port)).close()  # Otherwise another program's answers might be timed.
        except OSError as error:
            raise ForedraftError(f"cannot use port {self._port} ({error.strerror}); give another --port") from None
        log = folder / (re.sub(r"[^\w.]+", "-", self.server.name) + ".log")
        command = [*self._command, "--host", _HOST, "--port", str(self._port)]
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(command, env={**os.environ, **self._environment}, process_group=0, **streams)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not self._is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    remedy = f"see {log}, or give --without {self.server.engine}"
                    raise ForedraftError(f"{self.server.name} did not start; {remedy}")
                time.sleep(0.2)
            yield
        finally:
            for ending in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(_STOP_SECONDS)

    def _is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{_HOST}:{self._port}/health", trust_env=False).is_success
        return False


def _llama_arguments(server: Server, suite: Suite, ggufs: Path | None) -> list[str | Path]:
    """The KV cache holds one whole context, or a short conversation of two turns in every slot."""
    slots = max(suite.prompts)
    cache_tokens = max(suite.context, slots * (_SHORT_PROMPT_TOKENS + 2 * suite.max_tokens))
    arguments = ["-m", _file(ggufs, f"{suite.size}-{server.gguf}.gguf", "GGUF")]
    arguments += f"-t {THREADS} -np {slots} -c {cache_tokens} --cache-ram 0 --offline".split()
    if slots > 1:
        arguments += ["--kv-unified"]  # Otherwise a slot would have only its share of the cache.
    if server.speculation:
        arguments += ["--spec-type", "draft-simple", "-md", _file(ggufs, f"{DRAFT_SIZE}-Q8_0.gguf", "GGUF")]
        arguments += "--spec-draft-n-max {} --spec-draft-p-min {}".format(*server.speculation).split()
    return arguments


def _file(folder: Path | None, name: str, variable: str) -> Path:
    if folder is None:
        raise MissingPeerError(f"`{variable}` was not given")
    if not (folder / name).is_file():
        raise MissingPeerError(f"there was no `{name}` in `{variable}`")
    return (folder / name).absolute()


def _output(*command: str | Path) -> str:
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if run.returncode:
        raise MissingPeerError(f"`{_shown(command[0])}` ended with status {run.returncode} when asked for its version")
    return run.stdout


def _shown(word: str | Path) -> str:
    return word.name if isinstance(word, Path) else word
