import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.ops.cuda import kernels

ATTENTION = ("_attend_to_prefixes", "_attend_to_ancestors")
SHARED_BYTES = 99 << 10  # the least that a block may have on any GPU of capability 8 or later


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_few_sizes_of_pass_compile_anything_anew(capability, tmp_path):
    script = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(script, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    compiled = list(map(json.loads, done.stdout.splitlines()))

    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert {each["name"] for each in compiled} == set(re.findall(r"^    (_\w+)\[", source, re.MULTILINE))
    assert all(each["bytes"] for each in compiled)
    # The linear layer has tiles of 16, 32 and 64 rows, and row invariance has compiled the last already. From 65 rows
    # on, cuBLAS leaves the gate to a kernel of its own, and gives the next kernel another type.
    recompiled = {(each["name"], each["rows"]) for each in compiled if each["rows"] > 1}
    assert recompiled == {("_linear", 20), ("_gate", 100), ("_apply_rope_and_write_kv", 100)}
    assert max(each["shared"] for each in compiled) <= (SHARED_BYTES if capability == 80 else 227 << 10)
    # Row invariance needs both halves of attention to add up in the same order.
    prefixes, ancestors = ([e["tensor_core_layouts"] for e in compiled if e["name"] == name] for name in ATTENTION)
    assert all(prefixes)
    assert prefixes == ancestors[: len(prefixes)]
