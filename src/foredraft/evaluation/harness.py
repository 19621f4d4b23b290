"""The only place that imports lm-eval, which builds the prompts and grades the replies."""

import json
import logging
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from foredraft.errors import ForedraftError
from foredraft.evaluation.answering import Question
from foredraft.evaluation.documents import read_documents
from foredraft.evaluation.sandbox import runs_to_its_end
from foredraft.evaluation.settings import TASKS


class Adapter(LM):  # type: ignore[misc]
    """Presents stored replies to lm-eval as a model. They were generated earlier, so that contenders could take turns.

    A conversation passes through as JSON, since each contender applies its own model's template.
    """

    tokenizer_name = "foredraft"

    def __init__(self, replies: Sequence[str]) -> None:
        super().__init__()
        self._replies = replies

    @staticmethod
    def apply_chat_template(chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return json.dumps(chat_history)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return [self._replies[request.doc_id] for request in requests]

    def loglikelihood(self, requests: list[Any]) -> Any:
        raise AssertionError("the tasks only generate")

    loglikelihood_rolling = loglikelihood


class Exam:
    """The first `limit` questions of one of lm-eval's tasks, from a local file or the hub, and their grader."""

    def __init__(self, name: str, file: Path | None, limit: int | None, shots: int = 0) -> None:
        self.name, self._limit, self._kind = name, limit, TASKS[name]
        documents = read_documents(file, self._kind.fields) if file else None
        few_shot = self._kind.few_shot_definition if shots else None
        with _quietly():
            # HumanEval's own functions would fetch a scorer from the hub as they load, and run code with no limit.
            path = Path(lm_eval.__file__).parent / "tasks" / (few_shot or self._kind.definition)
            try:
                config = load_yaml(path, resolve_func=not self._kind.runs_code)
            except ImportError as error:
                raise ForedraftError(f"{name} needs {error.name}; run `pip install 'foredraft[eval]'`") from None
            if few_shot:
                config["num_fewshot"] = shots
            if self._kind.runs_code:
                config |= _CODE_SCORER
            if "instruction_id_list" in self._kind.fields:
                _check_sentence_splitter()
            if documents:
                config |= {"training_split": None, "fewshot_split": None}
                config["custom_dataset"] = lambda **_: {config["test_split"]: datasets.Dataset.from_list(documents)}
            try:
                self._task = ConfigurableTask(config=config)
                self._task.build_all_requests(
                    limit=limit,
                    apply_chat_template=True,
                    fewshot_as_multiturn=True,
                    chat_template=Adapter.apply_chat_template,
                )
            except Exception as error:  # The hub's and Arrow's errors have no common base class.
                remedy = "check its fields" if file else f"give a local copy with --task {name}=FILE"
                raise ForedraftError(
                    f"cannot load {file or config['dataset_path']} ({error!s:.200}); {remedy}"
                ) from None
        self.questions = [_question(instance) for instance in self._task.instances]
        if file and not self._kind.runs_code:
            self._check_grading(file)

    def grade(self, replies: Sequence[str]) -> list[bool]:
        """Return whether each reply is right."""
        with _quietly():
            random.seed(0)  # IFEval's checkers fill gaps at random
            if detector := sys.modules.get("langdetect"):
                detector.DetectorFactory.seed = 0
            results = lm_eval.evaluate(
                Adapter(replies),
                {"tasks": {self._task.task_name: self._task}},
                limit=self._limit,
                bootstrap_iters=0,
                apply_chat_template=True,
                confirm_run_unsafe_code=True,
            )
        samples = [s for s in results["samples"][self._task.task_name] if s["filter"] == self._kind.answer_filter]
        return [bool(sample[self._kind.metric]) for sample in sorted(samples, key=lambda sample: sample["doc_id"])]

    def _check_grading(self, file: Path) -> None:
        """Find records that the grader cannot handle now, and not after hours of generation."""
        try:
            self.grade(["A reply."] * len(self.questions))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise ForedraftError(
                f"{self.name} cannot grade the records of {file} ({error!r:.200}); check them"
            ) from None


def _question(request: Any) -> Question:
    context, generation = request.args
    messages = json.loads(context)
    opening = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
    # Many tokenizers join a line break to the indent after it. One that stands alone reads as a function's end.
    return Question(messages=messages, opening=opening.rstrip(), stop=list(generation["until"]))


def _programs(replies: Sequence[Sequence[str]], documents: Sequence[dict[str, str]]) -> list[str]:
    """Join each function header to the reply that continues it, up to the end of the code block."""
    bodies = (reply.partition("```")[0] for [reply] in replies)
    return [f"{document['prompt']}\n{body}" for body, document in zip(bodies, documents, strict=True)]


def passes(references: Sequence[str], predictions: Sequence[str]) -> float:
    return float(runs_to_its_end(f"{predictions[0]}\n{references[0]}"))


_CODE_SCORER = {
    "metric_list": [{"metric": passes, "aggregation": "mean", "higher_is_better": True}],
    "filter_list": [{"name": "create_test", "filter": [{"function": "custom", "filter_fn": _programs}]}],
}


def _check_sentence_splitter() -> None:
    """Check for the NLTK data that IFEval needs. lm-eval has already tried to download it."""
    import nltk

    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        raise ForedraftError(
            "ifeval needs NLTK's punkt_tab, which could not be downloaded; put it in a folder named by NLTK_DATA"
        ) from None


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide lm-eval's progress bars, and its advice on options that this command does not have."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        yield
