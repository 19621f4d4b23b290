"""A contender on this machine. It has a process to itself, so the peak memory is its own."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from foredraft.bench.codec import from_json, to_json
from foredraft.bench.contender import Attempt, RefusedError, Sampling
from foredraft.bench.settings import MethodSpec
from foredraft.data.prompts import Prompt
from foredraft.drafters.kinds import open_drafter
from foredraft.drafters.source import Target
from foredraft.errors import ForedraftError
from foredraft.methods import METHODS, find_method
from foredraft.models.partners import find_partner
from foredraft.models.source import ModelSource
from foredraft.models.weights import estimate_bytes
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.params import check_quantize
from foredraft.runtime.memory import available_bytes

_PROCESS_BYTES = 500e6  # Python, PyTorch and a tokenizer


class LocalMethod:
    """Drives `foredraft.bench.worker`, with a line of JSON each way for each call."""

    def __init__(self, spec: MethodSpec) -> None:
        self.name = spec.name
        self.description: dict[str, object] = {}
        self._spec = spec
        # In a group of its own, the worker is spared the terminal's Ctrl-C. It ends when its input closes.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "foredraft.bench.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )

    def load(self, concurrency: int, *, timeline: bool) -> None:
        self.description = self._call("load", self._spec, concurrency, timeline)

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def refusals(self, prompts: Sequence[Prompt], max_tokens: int) -> dict[int, str]:
        return {index: f"{self.name}: {reason}" for index, reason in self._call("refusals", prompts, max_tokens)}

    def attempt(self, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> Attempt:
        return from_json(Attempt, self._call("attempt", prompts, delays, sampling))

    def _call(self, *call: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(to_json(call).encode() + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise ForedraftError(
                f"the process of {self.name} ended with status {self._process.wait()}; "
                "if memory ran out, compare fewer methods at a time"
            )
        answer = json.loads(line)
        if "error" in answer:
            raise (RefusedError if answer["refused"] else ForedraftError)(f"{self.name}: {answer['error']}")
        return answer["value"]


def check_memory(specs: Sequence[MethodSpec]) -> None:
    """Refuses methods that cannot be in memory together, before any weights are downloaded or read."""
    needed, free = sum(_bytes_needed(spec) for spec in specs), available_bytes()
    if needed > free:
        raise ForedraftError(
            f"each method loads its own copy of the model, and {len(specs)} need about {needed / 1e9:.1f} GB where "
            f"{free / 1e9:.1f} GB are free; compare fewer at a time, or use --quantize int8"
        )


def _bytes_needed(spec: MethodSpec) -> float:
    target, device = ModelSource(spec.options["model"]), spec.options.get("device", "auto")
    if torch.cuda.is_available() and device.startswith(("auto", "cuda")) and not spec.options.get("quantize"):
        return _PROCESS_BYTES  # the GPU's room is checked as each method loads
    quantize = target.quantization or check_quantize(spec.options.get("quantize"))
    method = find_method(spec.method)
    draft = spec.options.get("draft") or (find_partner(target) if method.uses("small_model") else None)
    drafter_bytes = (
        open_drafter(draft).needs(Target(target), CpuBackend(1), METHODS["auto"]).weight_bytes if draft else 0
    )
    return _PROCESS_BYTES + estimate_bytes(target.parameter_count, target.config, quantize) + drafter_bytes
