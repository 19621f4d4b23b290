"""Compiles the kernels for a GPU that need not be there, as real models' passes would launch them.

The tensors are on PyTorch's `meta` device, which has no values, so a pass that made the host read one would fail.
Usage: compile_ahead.py CAPABILITY [CASE...]. It prints a line of JSON for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from foredraft.models.decoder import Decoder
from foredraft.models.families import parse_config
from foredraft.models.loaders import WeightLoader
from foredraft.models.weights import load_with
from foredraft.ops.arrays import Arrays
from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.cuda import tiles
from foredraft.ops.cuda.backend import CudaBackend
from foredraft.ops.cuda.kernels import launch
from foredraft.ops.cuda.layout.buckets import bucketed
from foredraft.ops.cuda.packing import on_device
from foredraft.ops.cuda.stream import Stream
from foredraft.ops.dtype import ROTATED, DType
from foredraft.ops.row_arrays import to_arrays
from foredraft.ops.rows import Rows
from foredraft.ops.tree import Bounds, Candidates, RateTable, roots
from foredraft.params import SamplingParams
from foredraft.sampling.batch import batch_sampler
from foredraft.sampling.protocol import Paths
from foredraft.sampling.sampler import Sampler

META = torch.device("meta")
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
PASSES = [(1, 1), (1, 32), (1, 1024)]  # sequences, and the rows of each
OTHER_PASSES = [(1, 64), (1, 3), (9, 1), (5, 4), (40, 1), (100, 1), (256, 1), (3, 100)]


def config(model_type, hidden, inner, heads, kv_heads, head_dim, vocabulary, layers=("full_attention",), **others):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary, "head_dim": head_dim}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 32_768}
    stack = {"num_hidden_layers": len(layers), "layer_types": list(layers)}
    return {"model_type": model_type} | sizes | heads | stack | others


QWEN3_8B = config("qwen3", 4096, 12_288, 32, 8, 128, 151_936)
WINDOW_AND_FULL = "sliding_attention", "full_attention"
MODELS = {
    "Qwen3-8B": (QWEN3_8B, DType.BF16, "fp16"),
    "Qwen3-30B-A3B": (
        config("qwen3_moe", 2048, 6144, 32, 4, 128, 151_936, num_experts=128, num_experts_per_tok=8)
        | {"moe_intermediate_size": 768},
        DType.Q4_K,
        "int8",
    ),
    "Qwen3.5-27B": (
        config("qwen3_5_text", 5120, 17_408, 24, 4, 256, 248_320, ("linear_attention", "full_attention"))
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        DType.Q4_K,
        "int8",
    ),
    "Gemma 4 E2B": (
        config("gemma4_text", 1536, 6144, 8, 1, 256, 262_144, WINDOW_AND_FULL * 2, global_head_dim=512)
        | {"sliding_window": 512, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0},
        DType.BF16,
        "fp16",
    ),
    "gpt-oss-20b": (
        config("gpt_oss", 2880, 2880, 64, 8, 64, 201_088, WINDOW_AND_FULL, num_local_experts=32, sliding_window=128),
        DType.MXFP4,
        "fp16",
    ),
    "LFM2-1.2B": (
        config("lfm2", 2048, 8192, 32, 8, 64, 65_536, ("conv", "full_attention"), block_auto_adjust_ff_dim=False),
        DType.F16,
        "fp16",
    ),
}


class EmptyLoader(WeightLoader):
    def __init__(self, spec, backend, dtype):
        super().__init__(spec)
        self.backend, self.dtype = backend, dtype

    def matrix(self, names, inputs, *, bias=False, gated=False, exact=False, fed_by=None):
        dtype = DType.F32 if exact and self.dtype.quantized else self.dtype
        matrix = self.backend.matrix(sum(names.values()) // (1 + gated), inputs, dtype, gated=gated)
        if bias:
            matrix.load_bias(np.zeros(matrix.height, np.float32))
        return matrix

    def array(self, name, shape):
        return np.ones(shape, np.float32)


def backend_with(kv_cache_dtype="fp16"):
    return CudaBackend(META, 1, graphs=False, row_invariant=True, kv_cache_dtype=kv_cache_dtype)


def model(fields, dtype, kv_cache_dtype):
    spec, backend = parse_config(fields, {}), backend_with(kv_cache_dtype)
    return Decoder(spec, load_with(EmptyLoader(spec, backend, dtype), spec.names.head), backend, 100).run


def weight_type(dtype):
    """Qwen3-8B's output projection, which also serves as an embedding."""
    backend = backend_with()
    matrix = backend.matrix(4096, 4096, dtype)

    def forward(ops):
        return [ops.linear(x := ops.embed(matrix), matrix, residual=x)]

    return backend.compile(forward, backend.kv_store((LayerCache(1, 2),), 1))


def sampling():
    """Every setting, for the target's logits and for those of a draft vocabulary."""
    backend, params = backend_with(), SamplingParams(temperature=1, top_p=0.9, presence_penalty=1, logprobs=1)
    sampler = Sampler(params, [0], seed=0, index=0, stop_tokens=(), grammar=None, backend=backend)
    batch = batch_sampler([sampler], backend, 151_936, 4)
    batch = batch._make(torch.from_numpy(each).to(META) if isinstance(each, np.ndarray) else each for each in batch)

    def forward(arrays):
        rows = arrays.tokens
        logits = torch.empty(len(rows), 151_936, device=META)
        ids = partial(torch.empty, dtype=torch.int64, device=META)
        paths = Paths(ids(len(rows)), ids(len(rows), 4))
        batch.logprobs(logits, paths.requests, paths.requests, batch.draw(logits, paths, paths.requests))
        batch.top_k(logits[:, :32_000], paths, 8, vocabulary=ids(32_000))
        constraints = [ids(len(rows), dtype=torch.int32)] * 3
        with mock.patch.object(type(batch), "_constraints", return_value=constraints):
            distributions = batch._replace(grammars=mock.Mock()).distributions(logits, paths)
        distributions.draw_among(paths.requests, distributions.top_k(paths.requests, 8, 0.5).tokens)

    return forward


def drafters_head():
    backend = backend_with()
    matrix = backend.matrix(248_320, 5120, DType.Q6_K)
    store = backend.kv_store((LayerCache(1, 2),), 1)
    return backend.compile(lambda ops: [ops.linear_blocks(ops.embed(matrix), matrix, 1552)], store)


def cache_moves():
    store = backend_with("int8").kv_store((LayerCache(8, 128),) * 36, 100)
    return lambda rows: store.copy(rows.slots, rows.positions)


def trees():
    """A plain level and one with everything, and their verification, in trees of several sizes."""
    backend = backend_with()
    xp, ops, verification = backend.arrays, backend.trees, backend.verification
    rates = RateTable(xp.full((12,), 0.0), xp.full((2, 15, 13), 0.0))

    def forward(_):
        for columns, merges in product((32, 512, 2048), (False, True)):
            tree, limits = roots(xp, 3, 16, columns), xp.arange(3)
            mask, bounds = tree.depths == 0 if merges else None, Bounds(limits, limits, limits, 64, True)
            frontier = ops.frontier(tree, bounds, width=3, first_output=0, covered=mask, starts=mask)
            tokens = xp.full((len(frontier.nodes), 4), 0)
            candidates = Candidates(tokens, xp.floats(tokens), tokens[:, :1] if merges else 0)
            ops.expand(tree, frontier, candidates, rates, first_column=1, round_number=1, merges=merges)
            selection = verification.select(tree, limits, limits, 64, 20)
            verification.review(tree, verification.accept(selection, selection.tokens).tokens)

    return forward


CASES = {name: partial(model, *settings) for name, settings in MODELS.items()}
CASES |= {dtype.name: partial(weight_type, dtype) for dtype in DType if dtype not in ROTATED.values()}
CASES |= {"sampling": sampling, "drafter's head": drafters_head, "cache moves": cache_moves, "trees": trees}


def facts(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"]), file.flush()
        flags = ["-res-usage", *["-sass"] * ("wgmma" in kernel.asm["ptx"])]
        tool = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        code = subprocess.run(tool, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", code).groups())
    widths = sorted(set(map(int, re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))))
    # Where ptxas cannot overlap Hopper's products, it gives each one a fence of its own.
    is_serial = 0 < code.count("HGMMA") == code.count("WARPGROUP.ARRIVE")
    return {
        "serial": is_serial,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "operand_widths": widths,
    }


def main(capability, *names):
    target, compiled, run = GPUTarget("cuda", capability := int(capability), 32), set(), triton.JITFunction.run
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
    launch.capability, tiles.shared_bytes = lambda _: divmod(capability, 10), lambda _: SHARED_BYTES[capability]

    def compile_only(self, *arguments, grid, warmup, **settings):
        kernel = run(self, *arguments, grid=grid, warmup=True, **settings)
        if kernel.hash not in compiled:
            compiled.add(kernel.hash)
            tile = [value for key, value in settings.items() if key.startswith(("BLOCK", "num_"))]
            kind = str([settings.get(key) for key in ("FORMAT", "DIM")] + [arguments[2] is None])
            about = {"name": kernel.name, "case": name, "rows": len(rows), "tile": tile, "kind": kind}
            print(json.dumps(about | facts(kernel)), flush=True)

    triton.JITFunction.run = compile_only
    for name in names or CASES:
        forward = CASES[name]()
        for sequences, length in PASSES + OTHER_PASSES * (name == "Qwen3-8B"):
            rows = Rows(outputs=list(range(min(sequences * length, 256))))
            for _ in range(sequences):
                rows.add_sequence(range(100), [0] * length, 500)
            rows.states = [[(500, 0)]] * sequences
            arrays = bucketed(Arrays(), to_arrays(rows), scans=True)
            forward(on_device(arrays, Stream(META)))


if __name__ == "__main__":
    main(*sys.argv[1:])
