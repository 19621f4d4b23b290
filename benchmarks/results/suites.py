"""The suites of `make bench`, which take about 90 minutes on two Ice Lake cores, and the record that each keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from foredraft.data.files import write_bytes
from foredraft.data.journal import to_json
from foredraft.errors import ForedraftError

THREADS = 2
SIZES = ("135M", "360M", "1.7B")
DRAFT_SIZE = "135M"
SPECULATIVE = ", speculative"

LLAMA_SPECULATION = {"F16": (3, 0.0), "Q8_0": (3, 0.8), "Q4_0": (3, 0.8)}
"""--spec-draft-n-max and --spec-draft-p-min for each GGUF format: the best of seven on the built-in prompts."""


def model_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@dataclass(frozen=True)
class Server:
    """A peer that a suite starts. `engine` is "llama.cpp", "transformers" or "vLLM"."""

    name: str
    engine: str
    gguf: str | None = None
    speculation: tuple[int, float] | None = None


def llama(gguf: str) -> tuple[Server, Server]:
    """Return llama.cpp without a draft model, and with one."""
    name = f"llama.cpp {gguf}"
    return Server(name, "llama.cpp", gguf), Server(name + SPECULATIVE, "llama.cpp", gguf, LLAMA_SPECULATION[gguf])


@dataclass(frozen=True, kw_only=True)
class Suite:
    """Contenders that stay loaded together for one run at each temperature and concurrency."""

    size: str = "1.7B"
    quantize: str | None = None
    methods: tuple[str, ...] = ("plain", "auto")
    servers: tuple[Server, ...] = ()
    temperatures: tuple[float, ...] = (0.0,)
    prompts: dict[int, int] = field(default_factory=lambda: {1: 13})
    """The number of prompts at each concurrency."""
    lengths: str = "any"
    """Which prompts to use: of "any" length, only "short" ones, or "long" ones that fill the context."""
    max_tokens: int = 64
    context: int = 2048


TRANSFORMERS, VLLM = Server("transformers", "transformers"), Server("vLLM", "vLLM")
_LOADS = {"temperatures": (0.0, 0.7), "prompts": {1: 13, 4: 8, 16: 16}, "lengths": "short", "max_tokens": 32}
_UNTRAINED = ("plain", "lookup", "chain", "tree", "minedraft", "smc", "auto")
_TRAINED = ("plain", "dflash", "d2sd", "flexdraft", "auto")

SUITES = {
    "16-bit": Suite(servers=(llama("F16")[1], TRANSFORMERS)),
    "int8": Suite(quantize="int8", servers=llama("Q8_0")),
    "int4": Suite(quantize="int4", servers=llama("Q4_0")),
    "methods": Suite(quantize="int8", methods=_UNTRAINED, servers=llama("Q8_0")[:1], **_LOADS),
    "trained": Suite(size="135M", methods=_TRAINED, servers=(llama("F16")[0], TRANSFORMERS, VLLM), **_LOADS),
    "long": Suite(prompts={1: 2}, lengths="long", context=4096),
    # In the suite 16-bit, vLLM would be a fifth copy of the model, which needs more than 24 GB in all.
    "vllm": Suite(methods=("auto",), servers=(VLLM,)),
}


def sweep_suite(gguf: str, lengths: Sequence[int], probabilities: Sequence[float]) -> Suite:
    """Compare llama.cpp's speculative settings. The servers share the memory pages of one GGUF file."""
    servers = [Server(f"n-max {n}, p-min {p:g}", "llama.cpp", gguf, (n, p)) for n, p in product(lengths, probabilities)]
    return Suite(methods=(), servers=(llama(gguf)[0], *servers), prompts={1: 6}, max_tokens=48, context=1024)


@dataclass
class Record:
    """suite.json, which a suite keeps beside the results folders of its runs."""

    terms: dict[str, Any]
    """What is measured: the model, the prompt file, the runs and the peers. A suite resumes only under equal terms."""
    commit: str
    bandwidths: list[float]
    """The memory's read bandwidth in bytes a second, before and after each run."""
    finished: str | None = None
    """The date on which the last run ended."""

    def write(self, folder: Path) -> None:
        write_bytes(folder / "suite.json", to_json(self, indent=1).encode())


def read_record(folder: Path) -> Record | None:
    try:
        return (
            TypeAdapter(Record).validate_json(path.read_bytes()) if (path := folder / "suite.json").exists() else None
        )
    except ValidationError:
        raise ForedraftError(f"{path} is damaged; give --fresh to measure the suite again") from None
