"""Each family and each weight type, with random weights of one shape and without the prefix cache.

A family's time for each active parameter is compared with Llama's. A weight type is compared with Q8_0: its prefill
for each parameter, and its decoding, which memory bounds, for each byte.
"""

import math
import shutil
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blocks_of_weights import random_blocks
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open

from benchmarks.features.cases import Case, Setup, Timing
from benchmarks.random_gguf import BLOCK, RandomGguf, qwen3
from foredraft import LLM, SamplingParams
from foredraft.models.families import FAMILIES
from foredraft.ops.dtype import QUANTIZED, DType

TOKENS = 16
PROMPTS = (16, 256)
LAYERS, EXPERTS, ACTIVE_EXPERTS = 4, 8, 2
GGUF_TYPES = [name for name in DType.__members__ if name in Type.__members__]


class Loaded(NamedTuple):
    llm: LLM
    work: Timing
    """What the times are divided by."""


class _OneType(RandomGguf):
    """The matrices repeat a few rows of random blocks, since the gguf package cannot quantise to most types."""

    def _chunks(self, name: str, shape: tuple[int, ...], kind: Type) -> Iterator[np.ndarray]:
        if kind in (Type.F32, Type.F16, Type.BF16, Type.MXFP4):
            yield from super()._chunks(name, shape, kind)
        else:
            yield np.resize(_rows(kind.name, shape[-1]), (shape[0], shape[-1] // DType[kind.name].block_size))


@cache
def _rows(dtype: str, inputs: int) -> np.ndarray:
    return random_blocks(DType[dtype], 61, inputs, size=inputs**-0.5)


class Models:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._hidden = BLOCK * math.ceil(3 * setup.scale)
        self._loaded: dict[str, Loaded] = {}
        setup.stack.callback(self._keep)

    def cases(self) -> Iterator[Case]:
        groups = ("family", self._family, FAMILIES, "llama"), ("weights", self._type, [*GGUF_TYPES, *QUANTIZED], "Q8_0")
        for feature, load, names, baseline in groups:
            for name in (each for each in names if each != baseline):
                for length in PROMPTS:
                    measure = partial(self._measure, load, (name, baseline), self._setup.scaled(length))
                    yield Case(feature, f"{name}, {length} tokens", "python", measure)

    def _keep(self, *names: str) -> None:
        for name in self._loaded.keys() - set(names):
            self._loaded.pop(name).llm.close()
            shutil.rmtree(self._setup.folder / name)

    def _measure(self, load: Callable[[str, Path], Loaded], names: tuple[str, str], length: int) -> tuple[Timing, ...]:
        """The seconds are for a model with the baseline's amount of work."""
        self._keep(*names)
        for name in set(names) - self._loaded.keys():
            (folder := self._setup.folder / name).mkdir()
            self._loaded[name] = load(name, folder)
        (own, work), (baseline, unit) = (self._loaded[name] for name in names)
        times = [self._setup.time_reply(partial(_reply, llm, length), TOKENS) for llm in (own, baseline)]
        return Timing(*np.array(times[0]) * unit / work), times[1]

    def _open(self, model: Path, quantize: str | None) -> LLM:
        return LLM(model, method="plain", quantize=quantize, threads=self._setup.settings["threads"], cache_tokens=2048)

    def _family(self, family: str, folder: Path) -> Loaded:
        from tiny import save_tiny_model, tiny_config  # This imports transformers.

        tiny, hidden = tiny_config(family).to_dict(), self._hidden
        shape: dict[str, Any] = {
            **{"num_hidden_layers": LAYERS, "hidden_size": hidden, "intermediate_size": 3 * hidden},
            **{"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 128, "head_dim": 64},
            **{"max_position_embeddings": 2048, "sliding_window": 128},
            **dict.fromkeys(("num_experts", "num_local_experts"), EXPERTS),
            **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), ACTIVE_EXPERTS),
            **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), hidden),
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
            "layer_types": list(islice(cycle(tiny.get("layer_types") or [None]), LAYERS)),
        }
        shape = {name: value for name, value in shape.items() if tiny.get(name)}
        shape |= {"global_head_dim": 128} if family.startswith("gemma4") else {}
        shape |= {"num_kv_shared_layers": 0} if tiny.get("num_kv_shared_layers") else {}  # Prefill would skip those.
        shape |= {"intermediate_size": hidden} if "num_local_experts" in shape else {}
        shape |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}} if family == "phi3" else {}
        save_tiny_model(folder, family, dtype="bfloat16", **shape)
        with safe_open(folder / "model.safetensors", "numpy") as file:
            sizes = {name: math.prod(file.get_slice(name).get_shape()) for name in list(file.keys())}
        idle = sum(size for name, size in sizes.items() if ".experts." in name or "put_linear." in name)
        active = sum(sizes.values()) - idle * (1 - ACTIVE_EXPERTS / EXPERTS)
        return Loaded(self._open(folder, self._setup.settings["quantize"]), Timing(active, active))

    def _type(self, name: str, folder: Path) -> Loaded:
        hidden, layers, quantize = self._hidden, self._setup.scaled(16), name if name in QUANTIZED else None
        model = qwen3(layers=layers, hidden=hidden, inner=3 * hidden, heads=hidden // 128, kv_heads=2, vocabulary=512)
        _OneType(model, "BF16" if quantize else name).write(folder / "model.gguf")
        llm = self._open(folder / "model.gguf", quantize)
        return Loaded(llm, Timing(1, llm._runtime.describe()["weight_bytes"]))


def _reply(llm: LLM, length: int, tokens: int) -> int:
    llm.reset_prefix_cache()
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    return len(llm.generate([[index * 37 % 251 for index in range(length)]], params)[0].token_ids)
