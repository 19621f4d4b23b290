"""Times the user's build of llama.cpp, with flash attention and all layers on one GPU."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.sizes import Workload
from benchmarks.results.commands import LeftOutError, llama_version
from foredraft.errors import ForedraftError

_BENCH, _BATCHED_BENCH = "llama-bench", "llama-batched-bench"
_DEVICES = {"cuda": "CUDA0", "cpu": "none"}
_CACHE_TYPES = {"fp16": "f16", "int8": "q8_0"}
_CACHE_PADDING = 256  # llama.cpp sizes the cache of each sequence in multiples of this.


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path
    device: str

    def version(self) -> str:
        """It refuses a build that lacks a program, or that would quietly be timed on the CPU."""
        for program in (_BENCH, _BATCHED_BENCH):
            if not (self.folder / program).exists():
                raise ForedraftError(f"There is no {program} in {self.folder}; give the bin folder of a whole build.")
        if self.device == "cuda" and _DEVICES["cuda"] not in self._output(_BENCH, "--list-devices"):
            raise ForedraftError(f"The llama.cpp in {self.folder} finds no CUDA device; build it with -DGGML_CUDA=ON.")
        try:
            return llama_version(self.folder / _BATCHED_BENCH)
        except LeftOutError as error:
            raise ForedraftError(f"{error}; build llama.cpp again.") from None

    def speeds(self, model: Path, work: Workload, runs: int) -> dict[str, float]:
        """Tokens a second for a prefill, and for decoding from an empty context."""
        sizes = ("-p", work.prompt, "-n", work.reply, "-r", runs)
        prefill, decode = self._records(_BENCH, model, *sizes, "-o", "jsonl")
        return {"prefill": max(prefill["samples_ts"]), "decode": max(decode["samples_ts"])}

    def serve(self, model: Path, work: Workload, runs: int, kv_cache_dtype: str) -> dict[str, float]:
        """Tokens a second for the prefill and for the decoding that follows it, and the seconds of both."""
        cache_tokens = work.requests * ((work.prompt + work.reply) // _CACHE_PADDING + 1) * _CACHE_PADDING
        cache = ("-c", cache_tokens, "-ctk", _CACHE_TYPES[kv_cache_dtype], "-ctv", _CACHE_TYPES[kv_cache_dtype])
        sizes = ("-npp", work.prompt, "-ntg", work.reply, "-npl", ",".join([str(work.requests)] * runs))
        records = self._records(_BATCHED_BENCH, model, *cache, *sizes, "--output-format", "jsonl")
        return {
            "prefill": max(record["speed_pp"] for record in records),
            "decode": max(record["speed_tg"] for record in records),
            "seconds": min(record["t"] for record in records),
        }

    def _records(self, program: str, model: Path, *arguments: object) -> list[dict]:
        output = self._output(program, "-m", model, "-fa", 1, "-ngl", 99, "-dev", _DEVICES[self.device], *arguments)
        records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        if not records:
            raise ForedraftError(f"{program} printed no timing.")
        return records

    def _output(self, program: str, *arguments: object) -> str:
        command = [self.folder / program, *map(str, arguments)]
        run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)
        if run.returncode:
            last_words = " ".join(run.stderr.splitlines()[-3:])
            raise ForedraftError(f"{program} ended with status {run.returncode}: {last_words}")
        return run.stdout
