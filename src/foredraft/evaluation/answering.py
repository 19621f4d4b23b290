"""Has each contender answer the questions that it has no reply to yet."""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from foredraft.bench.codec import to_json
from foredraft.bench.local import check_memory
from foredraft.bench.settings import NEUTRAL_SAMPLING, MethodSpec
from foredraft.bench.store import describe_machine
from foredraft.errors import ForedraftError
from foredraft.evaluation.replies import Question, Replies, Reply, fingerprint
from foredraft.evaluation.settings import Settings
from foredraft.ops.cores import usable_cores
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.params import SamplingParams
from foredraft.runtime.core import Runtime, RuntimeConfig


@dataclass(frozen=True)
class Job:
    """One contender and one question."""

    spec: MethodSpec
    task: str
    number: int
    question: Question
    key: str


def plan(settings: Settings, questions: Mapping[str, Sequence[Question]]) -> list[Job]:
    """Question by question. A question has the same seed for all contenders, so the exact ones give one text."""
    terms = (settings.max_tokens, settings.temperature, settings.chat_template_kwargs, version("foredraft"))
    contenders = [(spec, [spec.method, sorted(spec.options.items()), _local_files(spec)]) for spec in settings.methods]
    return [
        Job(spec, task, number, question, fingerprint(contender, question, settings.seed + number, terms))
        for task, asked in questions.items()
        for number, question in enumerate(asked)
        for spec, contender in contenders
    ]


def _local_files(spec: MethodSpec) -> list[tuple[str, int, int]]:
    """So that a model which has been trained again in its folder counts as another."""
    folders = (Path(spec.options[key]).expanduser() for key in ("model", "draft", "second") if key in spec.options)
    paths = [path for folder in folders for path in sorted(folder.glob("*.safetensors")) if path.is_file()]
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def this_machine() -> str:
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{describe_machine()['processor']}, {usable_cores()} cores, {CpuBackend(1).name}{gpu}"


def answer_all(settings: Settings, jobs: Sequence[Job], replies: Replies) -> Generator[tuple[int, int], None, None]:
    """Yields how many jobs are done, of how many. The timed ones go first, with the contenders taking turns."""
    machine, have = this_machine(), replies.by_key
    timed = [j for j in jobs if j.number < settings.timed and (j.key not in have or have[j.key].timed_on != machine)]
    others = [job for job in jobs if job.number >= settings.timed and job.key not in have]
    done = len(jobs) - len(timed) - len(others)
    with ExitStack() as stack:
        models = _Models(settings, [job.spec for job in (*timed, *others)], stack)
        prompts = {job.key: models.encode(job) for job in (*timed, *others)}
        yield done, len(jobs)
        for job in timed:
            replies.add(models.ask(job, prompts[job.key], machine))
            yield (done := done + 1), len(jobs)
        pool = ThreadPoolExecutor(settings.concurrency)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)  # closing an LLM ends the running ones
        for place, spec in enumerate(settings.methods):
            models.keep_only(settings.methods[place:])
            futures = [pool.submit(models.ask, job, prompts[job.key], None) for job in others if job.spec is spec]
            for future in as_completed(futures):
                replies.add(future.result())
                yield (done := done + 1), len(jobs)


class _Models:
    """Contenders that differ only in their SMC settings share one `LLM`."""

    def __init__(self, settings: Settings, specs: Sequence[MethodSpec], stack: ExitStack) -> None:
        self._settings = settings
        distinct = {self._name(spec): spec for spec in specs}
        check_memory(list(distinct.values()))
        batch: dict[str, Any] = {"max_batch": settings.concurrency}
        self._runtimes = {
            name: stack.enter_context(Runtime(RuntimeConfig(**batch | spec.llm_arguments())))
            for name, spec in distinct.items()
        }

    def of(self, spec: MethodSpec) -> Runtime:
        return self._runtimes[self._name(spec)]

    def keep_only(self, specs: Sequence[MethodSpec]) -> None:
        for name in self._runtimes.keys() - set(map(self._name, specs)):
            self._runtimes.pop(name).close()

    def encode(self, job: Job) -> list[int]:
        """A model with no chat template continues the bare text."""
        runtime, question = self.of(job.spec), job.question
        try:
            if runtime.tokenizer.has_chat_template:
                tokens = runtime.encode(question.messages, None, self._settings.chat_template_kwargs)
            else:
                tokens = runtime.encode("".join(message["content"] for message in question.messages))
            return runtime.encode(tokens + runtime.tokenizer.encode_reply(question.opening))
        except ForedraftError as error:
            raise ForedraftError(f"{job.spec.name}, {job.task} question {job.number + 1}: {error}") from None

    def ask(self, job: Job, prompt: list[int], machine: str | None) -> Reply:
        settings = self._settings
        params = SamplingParams(
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
            **NEUTRAL_SAMPLING,
            seed=settings.seed + job.number,
            stop=job.question.stop,
            smc=job.spec.smc(),
        )
        [result] = self.of(job.spec).generate([prompt], params)
        if (job.number + 1) % (2 * settings.concurrency) == 0:  # or each LLM's cache would grow to half of the memory
            self.of(job.spec).reset_prefix_cache()
        return Reply(
            key=job.key,
            contender=job.spec.name,
            task=job.task,
            question=job.number + 1,
            text=result.text,
            cut=result.finish_reason == "length",
            exact=result.exact,
            tokens=len(result.token_ids),
            steps=result.stats.steps,
            decode_seconds=result.stats.decode_seconds,
            timed_on=machine,
            effective_sample_size=result.smc.effective_sample_size if result.smc else None,
            resampling_rate=result.smc.resampling_rate if result.smc else None,
            collapses=result.smc.collapses if result.smc else 0,
        )

    @staticmethod
    def _name(spec: MethodSpec) -> str:
        return to_json([spec.method, sorted(spec.llm_arguments().items())])
