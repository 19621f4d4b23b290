"""The suites of `make bench`, and the record that each keeps."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from foredraft.data.files import write_bytes
from foredraft.data.journal import to_json
from foredraft.errors import ForedraftError

THREADS = 2
SIBLING_SIZES = ("135M", "360M", "1.7B")
"""The models that have the draft model's vocabulary."""
MODELS = {
    **{size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in SIBLING_SIZES},
    "3B": "HuggingFaceTB/SmolLM3-3B",
    "MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
DRAFT_SIZE = "135M"
LOOKUP_NGRAM = 3
SPECULATIVE, WITH_DRAFT_MODEL = ", speculative", " with the draft model"


def model_name(size: str) -> str:
    return MODELS[size]


@dataclass(frozen=True)
class Speculation:
    """How a peer drafts: up to so many `tokens`, by lookup or else with the draft model."""

    tokens: int
    min_prob: float = 0.0
    """A draft ends at a token to which the draft model gives less."""
    by_lookup: bool = False

    def __str__(self) -> str:
        return f"lookup, n-max {self.tokens}" if self.by_lookup else f"n-max {self.tokens}, p-min {self.min_prob:g}"


@dataclass(frozen=True)
class Server:
    """A peer that a suite starts. `engine` is a key of `commands.ENGINES`, and `weights` is one of its formats."""

    name: str
    engine: str
    weights: str | None = None
    to_tune: bool = False
    """Whether a sweep must first find its `speculation`."""
    speculation: Speculation | None = None
    untried: str | None = None
    """Why that sweep left out the draft model, if it did."""


def both_ways(engine: str, weights: str) -> tuple[Server, Server]:
    """Return a peer that decodes plainly, and one that speculates."""
    name = f"{engine} {weights}"
    return Server(name, engine, weights), Server(name + SPECULATIVE, engine, weights, to_tune=True)


def fastest_peers(gguf: str, openvino: str) -> tuple[Server, ...]:
    return *both_ways("llama.cpp", gguf), *both_ways("ik_llama.cpp", gguf), *both_ways("OpenVINO", openvino)


@dataclass(frozen=True, kw_only=True)
class Suite:
    """Contenders that stay loaded together for one run at each temperature and concurrency."""

    size: str = "1.7B"
    quantize: str | None = None
    gguf: str | None = None
    """With a format, foredraft runs the same GGUF file as the peers do."""
    methods: tuple[str, ...] = ("plain", "auto")
    servers: tuple[Server, ...] = ()
    temperatures: tuple[float, ...] = (0.0,)
    prompts: dict[int, int] = field(default_factory=lambda: {1: 13})
    """The number of prompts at each concurrency."""
    lengths: str = "any"
    """Which prompts to use: of "any" length, only "short" ones, or "long" ones that fill the context."""
    max_tokens: int = 64
    context: int = 2048

    @property
    def is_long(self) -> bool:
        return self.lengths == "long"


TRANSFORMERS, VLLM = Server("transformers", "transformers"), Server("vLLM", "vLLM")
LLAMA_F16, LLAMA_Q8_0 = (both_ways("llama.cpp", weights)[0] for weights in ("F16", "Q8_0"))
_LOADS = {"temperatures": (0.0, 0.7), "prompts": {1: 13, 4: 8, 16: 16}, "lengths": "short", "max_tokens": 32}
_UNTRAINED = ("plain", "lookup", "chain", "tree", "minedraft", "smc", "auto")
_TRAINED = ("plain", "dflash", "d2sd", "flexdraft", "auto")

SUITES = {
    "3B-Q4_K_M": Suite(size="3B", gguf="Q4_K_M", servers=fastest_peers("Q4_K_M", "int4")),
    "long": Suite(
        size="3B",
        gguf="Q4_K_M",
        methods=("auto",),
        servers=fastest_peers("Q4_K_M", "int4"),
        prompts={1: 2},
        lengths="long",
        max_tokens=128,
        context=8192,
    ),
    "int8": Suite(quantize="int8", servers=fastest_peers("Q8_0", "int8")),
    "int4": Suite(quantize="int4", servers=fastest_peers("Q4_0", "int4")),
    "methods": Suite(quantize="int8", methods=_UNTRAINED, servers=(LLAMA_Q8_0,), **_LOADS),
    "trained": Suite(size="135M", methods=_TRAINED, servers=(LLAMA_F16, TRANSFORMERS, VLLM), **_LOADS),
}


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
