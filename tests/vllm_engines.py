"""Real vLLM engines in this process, and the requests that tests/vllm gives them."""

import gc
import math
from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from foredraft.models.source import ModelSource
from foredraft.vllm_plugin.support import NO_TOKEN, drafter_arguments


def downloaded(name):
    """Return the folder of a model, so that vLLM has no need of the hub."""
    source = ModelSource(name)
    source.weights()
    return str(source.folder)


TARGET = downloaded("HuggingFaceTB/SmolLM2-360M-Instruct")
DRAFT = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
LENGTH = 3
# float32, because in bfloat16 the shape of a batch can flip a near-tie.
COMMON = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256, "max_num_seqs": 6}

PATTERN = r"[A-Z][a-z]{2,9} is in [A-Z][a-z]{2,9}\."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "capital": {"type": "boolean"}},
    "required": ["city", "capital"],
    "additionalProperties": False,
}
# Each is a question, and what its greedy request sets.
BACKLOG = [
    ("Why do cats purr?", {"max_tokens": 48}),
    ("Write a Python function that reverses a string.", {"max_tokens": 56}),
    ("Where is Paris?", {"max_tokens": 24, "structured_outputs": {"regex": PATTERN}}),
    ("Repeat this three times: the quick brown fox jumps over the lazy dog.", {"max_tokens": 40}),
    ("Describe the water cycle.", {"max_tokens": 44, "repetition_penalty": 1.2, "frequency_penalty": 0.3}),
    ("Say hello.", {"max_tokens": 1}),
    ("Describe Rome in JSON.", {"max_tokens": 32, "structured_outputs": {"json": SCHEMA}}),
    ("Count from 1 to 20, with commas.", {"max_tokens": 40, "stop": ["9"]}),
    ("What is the capital of Japan?", {"max_tokens": 24}),
    ("Explain what a prime number is.", {"max_tokens": 41}),
    ("List four fruits.", {"max_tokens": 30}),
    ("How does a bicycle work?", {"max_tokens": 33}),
]


class Step(NamedTuple):
    start: int
    """How many tokens the request had, prompt included."""
    draft: list[int]
    gained: int


class Run(NamedTuple):
    tokens: tuple[int, ...]
    steps: list[Step]
    """Those after the first token."""


def plugin(drafter, **settings):
    return drafter_arguments(drafter, LENGTH) | {"additional_config": {"foredraft": {"draft": DRAFT, **settings}}}


def minedraft(**settings):
    return plugin("MineDraft", **settings)


@contextmanager
def engine(model=TARGET, **arguments):
    llm = LLM(model, disable_log_stats=False, **(COMMON | arguments))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def conversation(question):
    return [{"role": "user", "content": question}]


def greedy(structured_outputs=None, **settings):
    structure = structured_outputs and StructuredOutputsParams(**structured_outputs)
    return SamplingParams(temperature=0, structured_outputs=structure, **settings)


def run_backlog(llm, count=None):
    conversations = [conversation(question) for question, _ in BACKLOG[:count]]
    outputs = llm.chat(conversations, [greedy(**settings) for _, settings in BACKLOG[:count]], use_tqdm=False)
    return [output.outputs[0].text for output in outputs]


@contextmanager
def counting(llm):
    """Yields a dict that, afterwards, holds how much each of vLLM's counters rose."""

    def read():
        return {metric.name.removeprefix("vllm:"): getattr(metric, "value", 0) for metric in llm.get_metrics()}

    before, rises = read(), {}
    yield rises
    rises.update({name: value - before.get(name, 0) for name, value in read().items()})


@contextmanager
def before_each_step(llm, action):
    step, steps = llm.llm_engine.step, iter(range(10_000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.llm_engine, "step", lambda: (action(next(steps)), step())[1])
        yield


@contextmanager
def recording(llm):
    """Yields a list that, afterwards, holds a Run for each request, as the scheduler saw it."""
    scheduler = scheduler_of(llm)
    update, steps, runs = scheduler.update_from_output, defaultdict(list), []

    def record(step, output):
        requests = [scheduler.requests[request_id] for request_id in step.num_scheduled_tokens]
        starts = {request: request.num_tokens for request in requests if request.num_output_tokens}
        drafts = {request_id: list(draft) for request_id, draft in step.scheduled_spec_decode_tokens.items()}
        outputs = update(step, output)
        for request, start in starts.items():
            draft = [token for token in drafts.get(request.request_id, []) if token != NO_TOKEN]
            steps[request].append(Step(start, draft, request.num_tokens - start))
        return outputs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "update_from_output", record)
        yield runs
    runs += (Run(tuple(request.all_token_ids), each) for request, each in steps.items())
    assert runs


def acceptance(counts):
    return counts["spec_decode_num_accepted_tokens"] / counts["spec_decode_num_draft_tokens"]


def check_sampling(llm, temperature, top_k):
    """Counts how often the likeliest token is drawn, against the chances that vLLM's log-probabilities give it."""
    params = [
        SamplingParams(temperature=temperature, top_k=top_k, logprobs=top_k, max_tokens=64, ignore_eos=True, seed=seed)
        for seed in range(6)
    ]
    with counting(llm) as counts:
        outputs = llm.chat([conversation("Tell me a story.")] * len(params), params, use_tqdm=False)
    ranks, chances = Counter(), []
    for reply in (output.outputs[0] for output in outputs):
        for token, likeliest in zip(reply.token_ids, reply.logprobs, strict=True):
            ranks[likeliest[token].rank] += 1
            weights = [math.exp(each.logprob / temperature) for each in likeliest.values()]
            chances.append(max(weights) / sum(weights))
    assert acceptance(counts) > 0.1
    assert 3 <= max(ranks) <= top_k
    assert abs(ranks[1] - sum(chances)) < 3.5 * math.sqrt(sum(chance * (1 - chance) for chance in chances))
