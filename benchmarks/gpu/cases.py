"""The list of cases. The most important come first, and those that read one file are neighbours."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.gpu import measures
from benchmarks.gpu.drafters import BLOCK_SIZE
from benchmarks.gpu.files import DRAFT_MODEL, FORMATS, gguf_name
from benchmarks.gpu.measures import Bench, Figures
from benchmarks.gpu.sizes import TINY, Sizes
from foredraft import SMCParams

FAMILIES = {"qwen3.5-4b": "Qwen3.5-4B", "gemma-4-e2b": "Gemma 4 E2B", "qwen3-30b-a3b": "Qwen3-30B-A3B"}


@dataclass(frozen=True)
class Case:
    title: str
    """How the report names it."""
    files: tuple[str, ...]
    """The random models that it reads."""
    measure: Callable[[Bench], Iterator[Figures]]


def all_cases(sizes: Sizes, device: str, step_format: str) -> dict[str, Case]:
    """The cases by name. The methods run on Qwen3-8B in `step_format`."""
    cases = _speeds(sizes, "qwen3-8b", "Qwen3-8B", trees=True) | _loads(sizes)
    for model, title in FAMILIES.items():
        cases |= _speeds(sizes, model, title)
    cases |= {"same-text": Case("The same text", (), measures.same_text)} | step_cases(sizes, step_format)
    if device == "cuda":
        cases["tiles"] = Case("Tiles", (), partial(measures.tiles, tiny=sizes is TINY))
    return cases


def speed_name(model: str, format: str) -> str:
    return f"{model}-{format.lower()}"


def _case(title: str, measure: Callable[..., Iterator[Figures]], **arguments: object) -> Case:
    files = tuple(arguments[key] for key in ("file", "draft") if key in arguments)
    return Case(title, files, partial(measure, **arguments))


def _speeds(sizes: Sizes, model: str, title: str, *, trees: bool = False) -> dict[str, Case]:
    speed = partial(_case, measure=measures.speed, counts=sizes.models[model].counts, trees=trees)
    return {speed_name(model, each): speed(f"{title} in {each}", file=gguf_name(model, each)) for each in FORMATS}


def _loads(sizes: Sizes) -> dict[str, Case]:
    serve = partial(_case, measure=measures.serve, file=gguf_name("qwen3-8b", "BF16"))
    long, (requests, prompt, reply) = f"Qwen3-8B in BF16 at {sizes.long.prompt:,} tokens", sizes.serving
    return {
        "long": serve(long, work=sizes.long),
        "long-int8": serve(f'{long}, `kv_cache_dtype="int8"`', work=sizes.long, kv_cache_dtype="int8"),
        "long-not-invariant": serve(f"{long}, `row_invariant=False`", work=sizes.long, row_invariant=False),
        "serving": serve(f"Qwen3-8B in BF16, {requests} requests of {prompt} in and {reply} out", work=sizes.serving),
    }


def step_cases(sizes: Sizes, format: str) -> dict[str, Case]:
    target, batches = gguf_name("qwen3-8b", format), sizes.batches
    step = partial(_case, measure=measures.steps, file=target, batches=batches[:-1], reply=sizes.step_reply)
    drafted = partial(step, draft=DRAFT_MODEL)
    trained = partial(step, reply=sizes.step_reply // 5)  # With these drafters, every token takes a step.
    block = partial(trained, draft_tokens=BLOCK_SIZE - 1)
    papers_smc = SMCParams(particles=8, draft_tokens=8, guard=0)
    return {
        "plain": step("`plain`", method="plain", batches=batches),
        "penalty": step("`plain` with a presence penalty", method="plain", presence_penalty=0.01),
        "lookup": step("`lookup`, copying its prompt", method="lookup"),
        "auto": drafted("`auto`", method="auto", batches=batches),
        "chain": drafted("`chain` of 4", method="chain", draft_tokens=4),
        "tree": drafted("`tree`", method="tree"),
        "minedraft": drafted("`minedraft` of 4", method="minedraft", draft_tokens=4),
        "smc": drafted("`smc`", method="smc", smc=SMCParams()),
        "smc-paper": drafted("`smc`, 8 particles of 8, no guard", method="smc", smc=papers_smc, batches=batches[:1]),
        "dflash": block(f"`dflash`, blocks of {BLOCK_SIZE}", method="dflash", draft="dflash"),
        "d2sd": block(f"`d2sd`, blocks of {BLOCK_SIZE}", method="d2sd", draft="dflash"),
        "flexdraft": block(f"`flexdraft`, blocks of {BLOCK_SIZE}", method="flexdraft", draft="flexdraft"),
        "eagle3": trained("`eagle3`, 7 deep", method="eagle3", draft="eagle3", draft_tokens=7),
    }
