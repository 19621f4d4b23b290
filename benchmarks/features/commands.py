"""Whole processes, from their start to their exit. Packed weights and other caches are already on disk.

| Feature | Baseline |
|---|---|
| A request's feature, an adapter, or the cold start of `serve` | `generate`, for the same prompt without it |
| The cold start of `generate` | A process that only imports PyTorch |
| A batch file, or `eval` | A script that gives `LLM.chat` the same prompts at once |
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from serving import command

from benchmarks.features.cases import Case, Setup, Timing
from benchmarks.features.requests import Ask, Json
from foredraft.models.source import ModelFiles

Work = Callable[[], object]
REPLY_TOKENS = 4

_SCRIPT = """
import json, sys
from foredraft import LLM, SamplingParams
settings, tokens, conversations = json.load(sys.stdin)
LLM(**settings).chat(conversations, SamplingParams(temperature=0, max_tokens=tokens))
"""


def python(*arguments: object, given: str = "") -> None:
    ended = subprocess.run([sys.executable, *map(str, arguments)], input=given, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(ended.stderr)


def options(fields: Json) -> Iterator[str]:
    """Turn the arguments of `LLM` or the fields of `SamplingParams` into a command's options."""
    for name, value in fields.items():
        if name == "structured_outputs":
            yield from options({"json_schema": json.dumps(value["json"])} if "json" in value else value)
        elif value is not None:
            value = [f"{token}={bias}" for token, bias in value.items()] if name == "logit_bias" else value
            yield from (f"--{name.replace('_', '-')}={each}" for each in (value if type(value) is list else [value]))


class Commands:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._prompt = setup.text(12)
        self._warm_up = cache(lambda: self._generate(out=setup.folder / "first.jsonl"))  # This fills the disk caches.

    def cases(self, asks: list[Ask]) -> Iterator[Case]:
        generate, scaled = self._generate, self._setup.scaled
        yield self._start("cold start", "generate", generate, partial(python, "-c", "import torch"))
        yield self._start("cold start", "serve", self._serve, generate)
        for ask in (each for each in asks if "command" in each.interfaces):
            yield self._start(ask.feature, ask.size, partial(generate, **ask.fields()), generate)
        for size, rank, layers in (("rank 8 on 2 matrices", 8, ("q_proj", "v_proj")), ("rank 64 on all", 64, "_proj")):
            adapter = cache(partial(self._adapter, rank, layers))
            yield self._start("LoRA adapter", size, lambda adapter=adapter: generate(model=adapter()), generate)
        for feature, work, counts in (("batch file", self._batch, (4, 2000)), ("eval", self._eval, (4, 200))):
            for count in counts:
                measure = partial(self._per_token, work, min(count, scaled(count)))
                yield Case(feature, f"{count} lines", "command", measure, warms_up=False)

    def _start(self, feature: str, size: str, own: Work, plain: Work) -> Case:
        def measure() -> tuple[Timing, Timing]:
            self._warm_up()
            return Timing(self._setup.seconds(own)), Timing(self._setup.seconds(plain))

        return Case(feature, size, "command", measure, warms_up=feature == "LoRA adapter")

    def _foredraft(self, *arguments: object, **fields: object) -> None:
        python("-m", "foredraft", *arguments, *options(self._setup.settings | {"temperature": 0} | fields))

    def _generate(self, **fields: object) -> None:
        self._foredraft("generate", "--json", self._prompt, max_tokens=1, **fields)

    def _serve(self) -> None:
        settings = dict(self._setup.settings)
        with command(settings.pop("model"), *options(settings)) as server:
            body = {"messages": [{"role": "user", "content": self._prompt}], "max_tokens": 1}
            server.http.post("/v1/chat/completions", json=body).raise_for_status()
            server.process.kill()

    def _adapter(self, rank: int, layers: str | tuple[str, ...]) -> Path:
        """Write a PEFT adapter of random weights."""
        base, folder, tensors = self._setup.settings["model"], self._setup.folder / f"lora-{rank}", {}
        normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        for path in ModelFiles(base).weight_paths():
            with safe_open(path, "numpy") as file:
                for layer in (name.removesuffix(".weight") for name in list(file.keys())):
                    if layer.endswith(layers):
                        outputs, inputs = file.get_slice(f"{layer}.weight").get_shape()
                        tensors[f"base_model.model.{layer}.lora_A.weight"] = normal((rank, inputs)) / 100
                        tensors[f"base_model.model.{layer}.lora_B.weight"] = normal((outputs, rank)) / 100
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "base_model_name_or_path": base, "r": rank}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return folder

    def _per_token(self, work: Callable[[Path], None], count: int) -> tuple[Timing, Timing]:
        """Both sides' whole time is divided by the most tokens that the replies may have."""
        self._warm_up()
        setup, path = self._setup, self._setup.folder / "questions.jsonl"
        questions = [setup.text(6, 6 * line) for line in range(count)]
        path.write_text("".join(json.dumps({"question": each, "answer": "#### 1"}) + "\n" for each in questions))
        (setup.folder / "answers.jsonl").unlink(missing_ok=True)
        form = "Q: {}\nA: Let's think step by step." if work == self._eval else "{}"
        conversations = [[{"role": "user", "content": form.format(each)}] for each in questions]
        script = partial(python, "-c", _SCRIPT, given=json.dumps([setup.settings, REPLY_TOKENS, conversations]))
        own, plain = (setup.seconds(each) / count / REPLY_TOKENS for each in (partial(work, path), script))
        return Timing(per_token=own), Timing(per_token=plain)

    def _batch(self, path: Path) -> None:
        self._foredraft("generate", prompts=path, out=path.with_stem("answers"), max_tokens=REPLY_TOKENS)

    def _eval(self, path: Path) -> None:
        self._foredraft("eval", task=f"gsm8k={path}", timed=0, max_tokens=REPLY_TOKENS)
