"""Compiles the kernels for a GPU that need not be there, as real models' passes would launch them.

The tensors are on PyTorch's `meta` device, which has no values, so a pass that made the host read one would fail.
Usage: compile_ahead.py CAPABILITY. It prints a line of JSON for each kernel.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.cuda.backend import CudaBackend
from foredraft.ops.cuda.kernels import pdl
from foredraft.ops.cuda.kernels.rank import rank_blocks
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Norm
from foredraft.ops.rows import Rows

META = torch.device("meta")
MODELS = {  # hidden, inner, heads, key-value heads, head_dim, type, whether heads have norms
    "Qwen3-8B": (4096, 12288, 32, 8, 128, DType.BF16, True),
    "SmolLM2-135M": (576, 1536, 9, 3, 64, DType.F16, False),
    "widest": (200, 200, 2, 1, 256, DType.F32, False),
}


def layer(hidden, inner, heads, kv_heads, head_dim, dtype, normed, *, row_invariant):
    backend = CudaBackend(META, 1, graphs=False, row_invariant=row_invariant)
    qkv, out = (
        backend.matrix((heads + 2 * kv_heads) * head_dim, hidden, dtype),
        backend.matrix(hidden, heads * head_dim, dtype),
    )
    gate_up, keys_values = (
        backend.matrix(inner, hidden, dtype, gated=True),
        backend.matrix(2 * kv_heads * head_dim, hidden, dtype),
    )
    if not normed:
        qkv.load_bias(torch.zeros(len(qkv.weight)).numpy())
    norm, head_norm = Norm(torch.ones(hidden), 1e-6), Norm(torch.ones(head_dim), 1e-6) if normed else None

    def forward(ops):
        x, rope_table = ops.embed(qkv), ops.rope_table([1.0] * (head_dim // 2))
        ops.write_kv(ops.linear(x, keys_values), rope_table, 0, head_norm)
        attended = ops.attention(ops.linear(x, qkv, norm=norm), rope_table, 1, head_norm, head_norm, 0.1)
        return [ops.linear(ops.gather_output_rows(ops.linear(attended, out, residual=x)), gate_up, norm=norm)]

    return backend.compile(forward, backend.kv_store((LayerCache(kv_heads, head_dim),) * 2, 100))


def main():
    target, kernels, launch = GPUTarget("cuda", int(sys.argv[1]), 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))

    def compile_only(self, *arguments, grid, warmup, **settings):
        kernel = launch(self, *arguments, grid=grid, warmup=True, **settings)
        kernels.setdefault(kernel.hash, (kernel, count))

    triton.JITFunction.run = compile_only
    pdl.options = lambda _: {"PDL": target.arch >= 90, "launch_pdl": target.arch >= 90}
    passes = [layer(*model, row_invariant=True) for model in MODELS.values()]
    passes.append(layer(*MODELS["Qwen3-8B"], row_invariant=False))
    for count in (1, 3, 20, 32, 40, 64, 100, 300):
        rows = Rows(outputs=list(range(count)))
        rows.add_sequence(range(100), [0] * count)
        for run in passes:
            run(rows)
        logits = torch.empty(count, 151_936, device=META)
        rank_blocks(logits, 151_936, torch.empty(count, 6, dtype=torch.int32, device=META), count)
    for kernel, rows in kernels.values():
        facts = {"name": kernel.name, "rows": rows, "shared": kernel.metadata.shared, "bytes": len(kernel.asm["cubin"])}
        layouts = sorted(re.findall(r"^#mma\d* = (.*)", kernel.asm["ttgir"], re.MULTILINE))
        print(json.dumps(facts | {"tensor_core_layouts": layouts}))


if __name__ == "__main__":
    main()
