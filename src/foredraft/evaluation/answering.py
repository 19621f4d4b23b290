"""Generates the replies that an evaluation's folder does not have yet."""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from foredraft.bench.contender import Sampling
from foredraft.bench.local import check_memory, identify_contender
from foredraft.bench.settings import NEUTRAL_SAMPLING, MethodSpec
from foredraft.bench.store import describe_machine
from foredraft.data.journal import Journal, to_json
from foredraft.data.prompts import Message
from foredraft.errors import ForedraftError
from foredraft.evaluation.scores import Reply
from foredraft.evaluation.settings import EvalSettings
from foredraft.ops.cores import usable_cores
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.params import SamplingParams
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.core import Runtime
from foredraft.runtime.devices import has_nvidia_driver
from foredraft.runtime.identity import chosen_device, digest


@dataclass(frozen=True, kw_only=True)
class Question:
    messages: list[Message]
    opening: str
    """The text with which the reply is made to begin."""
    stop: list[str]


@dataclass(frozen=True)
class Job:
    """One question for one contender."""

    spec: MethodSpec
    task: str
    number: int
    question: Question
    key: str
    """A hash of everything that decides the reply's text. The reply is stored under it."""


def plan(settings: EvalSettings, questions: Mapping[str, Sequence[Question]]) -> list[Job]:
    """List the jobs, question by question. All contenders share a question's seed, so exact methods give one text."""
    contenders = [_contender_jobs(settings, spec, questions) for spec in settings.methods]
    return [job for turn in zip(*contenders, strict=True) for job in turn]


def _contender_jobs(settings: EvalSettings, spec: MethodSpec, questions: Mapping[str, Sequence[Question]]) -> list[Job]:
    identity = identify_contender(spec, chosen_device(RuntimeConfig(**spec.llm_arguments())))
    terms = (settings.max_tokens, settings.temperature, settings.chat_template_kwargs, version("foredraft"))
    contender = digest([spec.method, spec.options, identity, terms])
    return [
        Job(spec, task, number, question, digest([contender, question, settings.seed + number]))
        for task, asked in questions.items()
        for number, question in enumerate(asked)
    ]


def check_room(specs: Sequence[MethodSpec]) -> None:
    check_memory(list(_distinct(specs).values()))


def _distinct(specs: Sequence[MethodSpec]) -> dict[str, MethodSpec]:
    return {_Models.name(spec): spec for spec in specs}


def this_machine() -> str:
    gpu = ""
    if has_nvidia_driver():
        import torch  # This takes longer than a short evaluation.

        gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{describe_machine()['processor']}, {usable_cores()} cores, {CpuBackend(1).name}{gpu}"


def answer(settings: EvalSettings, jobs: list[Job], replies: Journal[Reply]) -> Generator[tuple[int, int], None, None]:
    """Add the missing replies, and yield the number done and the total. Timed jobs go first, and one at a time."""
    machine, have = this_machine(), {reply.key: reply for reply in replies.records}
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
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)  # Closing a runtime ends its running requests.
        for place, spec in enumerate(settings.methods):
            models.keep_only(settings.methods[place:])
            futures = [pool.submit(models.ask, job, prompts[job.key], None) for job in others if job.spec is spec]
            for future in as_completed(futures):
                replies.add(future.result())
                yield (done := done + 1), len(jobs)


class _Models:
    """The loaded models. Contenders that differ only in their SMC settings share one `Runtime`."""

    def __init__(self, settings: EvalSettings, specs: Sequence[MethodSpec], stack: ExitStack) -> None:
        self._settings = settings
        check_room(specs)
        batch: dict[str, Any] = {"max_batch": settings.concurrency}
        self._runtimes = {
            name: stack.enter_context(Runtime(RuntimeConfig(**batch | spec.llm_arguments())))
            for name, spec in _distinct(specs).items()
        }

    def keep_only(self, specs: Sequence[MethodSpec]) -> None:
        for name in self._runtimes.keys() - set(map(self.name, specs)):
            self._runtimes.pop(name).close()

    def encode(self, job: Job) -> list[int]:
        """Return the prompt's token ids. A model without a chat template continues the bare text."""
        runtime, question = self._runtimes[self.name(job.spec)], job.question
        try:
            if runtime.tokenizer.has_chat_template:
                tokens = runtime.encode(question.messages, None, self._settings.chat_template_kwargs)
            else:
                tokens = runtime.encode("".join(message["content"] for message in question.messages))
            return runtime.encode(tokens + runtime.tokenizer.encode_reply(question.opening))
        except ForedraftError as error:
            raise ForedraftError(f"{job.spec.name}, {job.task} question {job.number + 1}: {error}") from None

    def ask(self, job: Job, prompt: list[int], machine: str | None) -> Reply:
        settings, runtime = self._settings, self._runtimes[self.name(job.spec)]
        sampling = Sampling(settings.max_tokens, settings.temperature, settings.seed + job.number)
        params = SamplingParams(**vars(sampling), **NEUTRAL_SAMPLING, stop=job.question.stop, smc=job.spec.smc())
        [result] = runtime.generate([prompt], params)
        if (job.number + 1) % (2 * settings.concurrency) == 0:  # Otherwise each KV cache would fill half the memory.
            runtime.reset_prefix_cache()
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
    def name(spec: MethodSpec) -> str:
        return to_json([spec.method, sorted(spec.llm_arguments().items())])
