"""The command that serves each peer: on loopback, with two threads, no prefix cache and no reports to anyone."""

import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.results.suites import DRAFT_SIZE, THREADS, Rival, Suite, model_name
from foredraft.bench.settings import PeerSpec

HOST = "127.0.0.1"
_VLLM_CACHE_GIB = 1
_THREADS = {"OMP_NUM_THREADS": str(THREADS)}
_NO_REPORTS = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": str(_VLLM_CACHE_GIB),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # A worker process would spin for a second after each reply, on a core that the next contender needs.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # What vLLM sets for its worker when it binds the threads itself.
    "KMP_BLOCKTIME": "5",
    "KMP_TPAUSE": "0",
}


class MissingPeerError(Exception):
    """Says, for the page, why a peer is left out."""


@dataclass(frozen=True, kw_only=True)
class Installed:
    """The peers' folders."""

    llama: Path | None = None
    gguf: Path | None = None
    vllm: Path | None = None
    llama_version: str | None = None
    """For a build from an archive, which does not know its own commit."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    rival: Rival
    version: str
    command: list[str | Path]
    port: int
    environment: dict[str, str | Path] = field(default_factory=dict)
    model: str | None = None
    """What requests must name, if the server cannot tell."""

    def spec(self) -> PeerSpec:
        return PeerSpec(self.rival.name, f"http://{HOST}:{self.port}/v1", self.model)

    def arguments(self) -> list[str]:
        return [*map(str, self.command), "--host", HOST, "--port", str(self.port)]

    def shown(self) -> str:
        """The command for the page, with each path cut to its last part."""
        settings = [f"{name}={_shown(value)}" for name, value in self.environment.items()]
        return " ".join([*settings, *map(_shown, self.command), "--host", HOST])


def prepare(rival: Rival, suite: Suite, installed: Installed, port: int) -> Launch:
    engines = {"llama.cpp": _llama, "transformers": _transformers, "vLLM": _vllm}
    return engines[rival.engine](rival, suite, installed, port)


def _llama(rival: Rival, suite: Suite, installed: Installed, port: int) -> Launch:
    server = _file(installed.llama, "llama-server", "LLAMA")
    slots = max(suite.prompts)
    command: list[str | Path] = [server, "-m", _file(installed.gguf, f"{suite.size}-{rival.gguf}.gguf", "GGUF")]
    command += f"-t {THREADS} -np {slots} -c {suite.cache_tokens} --cache-ram 0 --offline".split()
    if slots > 1:
        command += ["--kv-unified"]  # or else a slot would have only its share of the context
    if rival.speculation:
        most, least_chance = rival.speculation
        command += ["--spec-type", "draft-simple", "-md", _file(installed.gguf, f"{DRAFT_SIZE}-Q8_0.gguf", "GGUF")]
        command += ["--spec-draft-n-max", str(most), "--spec-draft-p-min", str(least_chance)]
    said = _output(server, "--version")
    version = found[1] if (found := re.search(r"^version: (.+)", said, re.MULTILINE)) else "unknown"
    return Launch(rival=rival, version=installed.llama_version or version, command=command, port=port)


def _transformers(rival: Rival, suite: Suite, installed: Installed, port: int) -> Launch:
    programs, model = Path(sys.executable).parent, model_name(suite.size)
    command = [_file(programs, "transformers", "VENV"), "serve", model, "--device", "cpu", "--dtype", "bfloat16"]
    return Launch(
        rival=rival,
        version=_version(programs, "transformers"),
        command=command,
        port=port,
        environment={**_THREADS, **_NO_REPORTS},
        model=model,
    )


def _vllm(rival: Rival, suite: Suite, installed: Installed, port: int) -> Launch:
    programs = installed.vllm and installed.vllm / "bin"
    program = _file(programs, "vllm", "VLLM_VENV")
    command: list[str | Path] = [program, "serve", model_name(suite.size), "--dtype", "bfloat16", "--enforce-eager"]
    command += f"--max-model-len {suite.context} --max-num-seqs {max(suite.prompts)} --no-enable-prefix-caching".split()
    openmp = program.parents[1] / "lib/libiomp5.so"  # which vLLM advises preloading
    preload = {"LD_PRELOAD": openmp} if openmp.exists() else {}
    return Launch(
        rival=rival,
        version=_version(program.parent, "vllm"),
        command=command,
        port=port,
        environment={**_THREADS, **_NO_REPORTS, **_VLLM_ENVIRONMENT, **preload},
    )


def _file(folder: Path | None, name: str, variable: str) -> Path:
    if folder is None:
        raise MissingPeerError(f"`{variable}` was not given")
    if not (folder / name).is_file():
        raise MissingPeerError(f"there was no `{name}` in `{variable}`")
    return (folder / name).absolute()


def _version(programs: Path, package: str) -> str:
    return _output(programs / "python", "-c", f"import importlib.metadata as m; print(m.version({package!r}))").strip()


def _output(*command: str | Path) -> str:
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if run.returncode:
        raise MissingPeerError(f"`{_shown(command[0])}` ended with status {run.returncode} when asked for its version")
    return run.stdout


def _shown(word: str | Path) -> str:
    return word.name if isinstance(word, Path) else word
