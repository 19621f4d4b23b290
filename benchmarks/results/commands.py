"""The command that serves each peer: with two threads, no prefix cache and no usage reports."""

import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from benchmarks.results.suites import DRAFT_SIZE, LOOKUP_NGRAM, THREADS, Server, Suite, model_name

HOST = "127.0.0.1"
_SHORT_PROMPT_TOKENS = 192
_PYTHON_ENVIRONMENT = {
    "OMP_NUM_THREADS": str(THREADS),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"), "1"),
}
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A worker process would spin on a core that the next contender needs.
    "KMP_BLOCKTIME": "5",  # vLLM sets these two itself only when it binds its threads.
    "KMP_TPAUSE": "0",
}

Word = str | Path


class LeftOutError(Exception):
    """The reason why a peer or a suite is left out, as the results page gives it."""


@dataclass(frozen=True, kw_only=True)
class Command:
    """A server's command line, without its host and port."""

    words: list[Word]
    version: str
    environment: dict[str, Word] = field(default_factory=dict)
    batches: bool = True
    """False if the server answers one request at a time."""
    model: str | None = None
    """The model that requests must name, if the server lists several."""
    port_offset: int = 0

    def __str__(self) -> str:
        """Each path is cut to its last part, so that the page says nothing about the machine's folders."""
        settings = [f"{name}={_shown(value)}" for name, value in self.environment.items()]
        return " ".join([*settings, *map(_shown, self.words), "--host", HOST])


def gguf_file(options: Namespace, size: str, weights: str | None) -> Path:
    return _existing(options.gguf, f"{size}-{weights}.gguf", "GGUF")


def _llama_cpp(server: Server, suite: Suite, options: Namespace) -> Command:
    program = _existing(options.llama, "llama-server", "LLAMA")
    words = [program, *_gguf_arguments(server, suite, options), "--offline"]
    if max(suite.prompts) > 1:
        words += ["--kv-unified"]  # Otherwise a slot would have only its share of the cache.
    if (setting := server.speculation) and setting.by_lookup:
        words += ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", str(LOOKUP_NGRAM)]
        words += ["--spec-ngram-simple-size-m", str(setting.tokens)]
    elif setting:
        words += ["--spec-type", "draft-simple", "-md", gguf_file(options, DRAFT_SIZE, "Q8_0")]
        words += ["--spec-draft-n-max", str(setting.tokens), "--spec-draft-p-min", str(setting.min_prob)]
    return Command(words=words, version=options.llama_version or llama_version(program))


def _ik_llama_cpp(server: Server, suite: Suite, options: Namespace) -> Command:
    program = _existing(options.ik, "llama-server", "IK")
    words = [program, *_gguf_arguments(server, suite, options), "--jinja", "--run-time-repack"]
    if (setting := server.speculation) and setting.by_lookup:
        sizes = f"ngram_size_n={LOOKUP_NGRAM},ngram_size_m={setting.tokens}"
        words += ["--spec-type", f"ngram-simple:n_max={setting.tokens},{sizes}"]
    elif setting:
        words += ["-md", gguf_file(options, DRAFT_SIZE, "Q8_0")]
        words += ["--spec-type", f"draft:n_max={setting.tokens},p_min={setting.min_prob}"]
    # It does not set SO_REUSEADDR, so for a minute after it stops, no other engine can listen on its port.
    return Command(words=words, version=llama_version(program), port_offset=100)


def _openvino(server: Server, suite: Suite, options: Namespace) -> Command:
    python = _existing(options.openvino and options.openvino / "bin", "python", "OPENVINO_VENV")
    model = _existing(options.ir, f"{suite.size}-{server.weights}", "IR")
    words = [python, Path(__file__).with_name("openvino_server.py"), model, "--threads", str(THREADS)]
    if setting := server.speculation:
        words += ["--draft-tokens", str(setting.tokens)]
        if setting.by_lookup:
            words += ["--ngram", str(LOOKUP_NGRAM)]
        else:
            words += ["--draft", _existing(options.ir, f"{DRAFT_SIZE}-int8", "IR")]
    return Command(words=words, version=_package_version(python, "openvino-genai"), batches=False)


def _transformers(server: Server, suite: Suite, options: Namespace) -> Command:
    program, model = _existing(Path(sys.executable).parent, "transformers", "VENV"), model_name(suite.size)
    return Command(
        words=[program, "serve", model, "--device", "cpu", "--dtype", "bfloat16"],
        version=_package_version(program.with_name("python"), "transformers"),
        environment=_PYTHON_ENVIRONMENT,
        batches=False,
        model=model,
    )


def _vllm(server: Server, suite: Suite, options: Namespace) -> Command:
    program = _existing(options.vllm and options.vllm / "bin", "vllm", "VLLM_VENV")
    flags = f"--dtype bfloat16 --enforce-eager --max-model-len {suite.context} --max-num-seqs {max(suite.prompts)}"
    openmp = program.parents[1] / "lib/libiomp5.so"  # vLLM advises preloading it.
    return Command(
        words=[program, "serve", model_name(suite.size), *flags.split(), "--no-enable-prefix-caching"],
        version=_package_version(program.with_name("python"), "vllm"),
        environment=_PYTHON_ENVIRONMENT | _VLLM_ENVIRONMENT | ({"LD_PRELOAD": openmp} if openmp.exists() else {}),
    )


ENGINES: dict[str, Callable[[Server, Suite, Namespace], Command]] = {
    "llama.cpp": _llama_cpp,
    "ik_llama.cpp": _ik_llama_cpp,
    "OpenVINO": _openvino,
    "transformers": _transformers,
    "vLLM": _vllm,
}


def _gguf_arguments(server: Server, suite: Suite, options: Namespace) -> list[Word]:
    """The KV cache holds one whole context, or a short conversation of two turns in every slot."""
    slots = max(suite.prompts)
    cache_tokens = max(suite.context, slots * (_SHORT_PROMPT_TOKENS + 2 * suite.max_tokens))
    flags = f"-t {THREADS} -np {slots} -c {cache_tokens} --cache-ram 0"
    if suite.is_long:
        flags += " -ctk q8_0 -ctv q8_0"
    return ["-m", gguf_file(options, suite.size, server.weights), *flags.split()]


def _existing(folder: Path | None, name: str, variable: str) -> Path:
    if folder is None:
        raise LeftOutError(f"`{variable}` was not given")
    if not (folder / name).exists():
        raise LeftOutError(f"there was no `{name}` in `{variable}`")
    return (folder / name).absolute()


def llama_version(program: Path) -> str:
    found = re.search(r"^version: (.+)", _output(program, "--version"), re.MULTILINE)
    return found[1] if found else "unknown"


def _package_version(python: Path, package: str) -> str:
    return _output(python, "-c", f"import importlib.metadata as m; print(m.version({package!r}))").strip()


@cache  # Every setting of a sweep asks the same program for its version.
def _output(*command: Word) -> str:
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if run.returncode:
        raise LeftOutError(f"`{_shown(command[0])}` ended with status {run.returncode} when asked for its version")
    return run.stdout


def _shown(word: Word) -> str:
    return word.name if isinstance(word, Path) else word
