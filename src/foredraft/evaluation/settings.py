"""The settings of an evaluation, and the table of its tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.bench.settings import MAX_SEED, MethodSpec
from foredraft.errors import ForedraftError
from foredraft.params import LARGEST_MAX_BATCH, SamplingParams, check_int


@dataclass(frozen=True, kw_only=True)
class Task:
    """How to run one of lm-eval's tasks."""

    definition: str
    """The path of the task's YAML file inside lm-eval."""
    metric: str
    answer_filter: str
    fields: Mapping[str, type]
    """The fields that each record of a local file must have, with their types."""
    runs_code: bool = False
    few_shot_definition: str | None = None
    """The YAML file of the variant that has worked examples before the question."""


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
class EvalSettings:
    methods: Sequence[MethodSpec]
    baseline: str
    tasks: Mapping[str, Path | None]
    """Each task's local file, or None if its data comes from the hub."""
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
        if not self.run_code and (unsafe := [name for name in self.tasks if TASKS[name].runs_code]):
            raise ForedraftError(
                f"{unsafe[0]} runs the code that the model writes, with your rights; add --allow-code-execution, "
                "preferably in a container"
            )
        for spec in self.methods:
            spec.smc()  # Constructing it checks the values.
        if self.limit is not None:
            check_int("--limit", self.limit, 1)
        check_int("--shots", self.shots, 0, 8)
        check_int("--timed", self.timed, 0)
        check_int("--concurrency", self.concurrency, 1, LARGEST_MAX_BATCH)
        check_int("--seed", self.seed, 0, MAX_SEED)
        SamplingParams(max_tokens=self.max_tokens, temperature=self.temperature)  # Constructing it checks the values.


def parse_tasks(texts: Sequence[str]) -> dict[str, Path | None]:
    """Parse "gsm8k" and "gsm8k=FILE"."""
    tasks: dict[str, Path | None] = {}
    for text in texts:
        name, equals, file = (part.strip() for part in text.partition("="))
        if (name := name.lower()) not in TASKS or (equals and not file):
            raise ForedraftError(f"--task takes NAME or NAME=FILE with one of {', '.join(TASKS)}, not {text!r}")
        if name in tasks:
            raise ForedraftError(f"--task {name} is given twice; drop one")
        tasks[name] = Path(file).expanduser() if file else None
    return tasks
