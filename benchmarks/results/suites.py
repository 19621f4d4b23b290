"""What is measured. The sizes make all suites together take about 90 minutes on two Ice Lake cores."""

from dataclasses import dataclass, field
from typing import Literal

THREADS = 2
SIZES = ("135M", "360M", "1.7B")
DRAFT_SIZE = "135M"
SAMPLED = 0.7
_SHORT_PROMPT_TOKENS = 192

# For each GGUF format: --spec-draft-n-max and --spec-draft-p-min, the best of seven on the built-in prompts.
# `--sweep FORMAT` compares others.
LLAMA_SPECULATION = {
    "F16": (3, 0.0),
    "Q8_0": (3, 0.8),
    "Q4_0": (3, 0.8),
}


def model_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@dataclass(frozen=True)
class Rival:
    """A peer that a suite wants beside it."""

    name: str
    engine: Literal["llama.cpp", "transformers", "vLLM"]
    gguf: str | None = None
    speculation: tuple[int, float] | None = None
    batches: bool = True
    """False if it answers one request at a time. Its queue then hides its decode speed under load."""


def llama(gguf: str) -> Rival:
    return Rival(f"llama.cpp {gguf}", "llama.cpp", gguf)


def speculative_llama(gguf: str) -> Rival:
    return Rival(f"llama.cpp {gguf}, speculative", "llama.cpp", gguf, LLAMA_SPECULATION[gguf])


TRANSFORMERS = Rival("transformers", "transformers", batches=False)
VLLM = Rival("vLLM", "vLLM")


@dataclass(frozen=True, kw_only=True)
class Suite:
    name: str
    title: str
    kind: Literal["precision", "load", "long"]
    """Which section of the page shows it."""
    size: str = "1.7B"
    quantize: str | None = None
    methods: tuple[str, ...] = ("plain", "auto")
    rivals: tuple[Rival, ...] = ()
    temperatures: tuple[float, ...] = (0.0,)
    prompts: dict[int, int] = field(default_factory=lambda: {1: 13})
    """How many at each concurrency."""
    shortest: bool = False
    """Whether a category of long prompts gives its shortest, to save time."""
    max_tokens: int = 64
    context: int = 2048
    """The most tokens in a prompt and its reply."""

    @property
    def cache_tokens(self) -> int:
        """Room for one whole context, or for the most short conversations at once, with two turns each."""
        return max(self.context, max(self.prompts) * (_SHORT_PROMPT_TOKENS + 2 * self.max_tokens))


_LOADS = {"temperatures": (0.0, SAMPLED), "prompts": {1: 13, 4: 8, 16: 16}, "shortest": True, "max_tokens": 32}

SUITES = {
    suite.name: suite
    for suite in (
        Suite(name="16-bit", title="16 bits", kind="precision", rivals=(speculative_llama("F16"), TRANSFORMERS)),
        Suite(
            name="int8",
            title="8 bits",
            kind="precision",
            quantize="int8",
            rivals=(llama("Q8_0"), speculative_llama("Q8_0")),
        ),
        Suite(
            name="int4",
            title="4 bits",
            kind="precision",
            quantize="int4",
            rivals=(llama("Q4_0"), speculative_llama("Q4_0")),
        ),
        Suite(
            name="methods",
            title="Methods that need no training",
            kind="load",
            quantize="int8",
            methods=("plain", "lookup", "chain", "tree", "minedraft", "smc", "auto"),
            rivals=(llama("Q8_0"),),
            **_LOADS,
        ),
        Suite(
            name="trained",
            title="Trained drafters",
            kind="load",
            size="135M",
            methods=("plain", "dflash", "d2sd", "flexdraft", "auto"),
            rivals=(llama("F16"), TRANSFORMERS, VLLM),
            **_LOADS,
        ),
        Suite(name="long", title="A long context", kind="long", prompts={1: 2}, context=4096),
        # With the contenders of 16-bit, vLLM would be a fifth copy of the model: more than 24 GB in all.
        Suite(name="vllm", title="16 bits, beside vLLM", kind="precision", methods=("auto",), rivals=(VLLM,)),
    )
}
