"""What an evaluation compares, and on which tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.bench.settings import MAX_SEED, MethodSpec, check_names
from foredraft.errors import ForedraftError
from foredraft.params import LARGEST_MAX_BATCH, SamplingParams, check_int


@dataclass(frozen=True, kw_only=True)
class Task:
    definition: str
    """Its file among lm-eval's tasks."""
    metric: str
    answer_filter: str
    fields: Mapping[str, type]
    """Of a document."""
    runs_code: bool = False
    few_shot_definition: str | None = None
    """Its form with worked examples before the question."""


TASKS = {
    "gsm8k": Task(
        definition="gsm8k/gsm8k-cot-zeroshot.yaml",
        few_shot_definition="gsm8k/gsm8k-cot.yaml",
        metric="exact_match",
        answer_filter="flexible-extract",
        fields={"question": str, "answer": str},
    ),
    "ifeval": Task(
        definition="ifeval/ifeval.yaml",
        metric="prompt_level_strict_acc",
        answer_filter="none",
        fields={"key": str, "prompt": str, "instruction_id_list": list, "kwargs": list},
    ),
    "humaneval": Task(
        definition="humaneval/humaneval_instruct.yaml",
        metric="passes",
        answer_filter="create_test",
        fields={"prompt": str, "test": str, "entry_point": str},
        runs_code=True,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    methods: Sequence[MethodSpec]
    baseline: str
    tasks: Mapping[str, Path | None]
    """Each with its local file, unless it comes from the hub."""
    limit: int | None
    shots: int
    timed: int
    concurrency: int
    max_tokens: int
    temperature: float
    seed: int
    chat_template_kwargs: Mapping[str, Any] | None
    run_code: bool

    def __post_init__(self) -> None:
        names = [method.name for method in self.methods]
        check_names(names)
        if self.baseline not in names:
            raise ForedraftError(f"--baseline {self.baseline!r} is not a contender; choose from {names}")
        if not self.run_code and (unsafe := [name for name in self.tasks if TASKS[name].runs_code]):
            raise ForedraftError(
                f"{unsafe[0]} runs the code that the model writes, with your rights; add --allow-code-execution, "
                "preferably in a container"
            )
        if self.limit is not None:
            check_int("--limit", self.limit, 1)
        check_int("--shots", self.shots, 0, 8)
        check_int("--timed", self.timed, 0)
        check_int("--concurrency", self.concurrency, 1, LARGEST_MAX_BATCH)
        check_int("--seed", self.seed, 0, MAX_SEED)
        SamplingParams(max_tokens=self.max_tokens, temperature=self.temperature)  # checks them


def parse_tasks(texts: Sequence[str]) -> dict[str, Path | None]:
    """Reads "gsm8k" and "gsm8k=FILE"."""
    tasks: dict[str, Path | None] = {}
    for text in texts:
        name, equals, file = (part.strip() for part in text.partition("="))
        if (name := name.lower()) not in TASKS or (equals and not file):
            raise ForedraftError(f"--task takes NAME or NAME=FILE with one of {', '.join(TASKS)}, not {text!r}")
        if name in tasks:
            raise ForedraftError(f"--task {name} is given twice; drop one")
        tasks[name] = Path(file).expanduser() if file else None
    return tasks
