"""What the compiler says of each kernel, for GPUs that need not be there. `make test-compile` runs this module."""

import json
import os
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from foredraft.ops import cuda

SCRIPT = Path(__file__).with_name("compile_ahead.py")
SHARED_BYTES = runpy.run_path(str(SCRIPT))["SHARED_BYTES"]


@pytest.fixture(scope="module", params=SHARED_BYTES, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(capability, tmp_path_factory):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    cases = ["Qwen3-8B", "Q4_K"] * (capability == 80)  # Its code is sm_86's, but it has room for other tiles.
    script = [sys.executable, SCRIPT, str(capability), *cases]
    done = subprocess.run(script, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def test_every_kernel_compiles_without_spills_and_within_shared_memory(compiled, capability):
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r"^ {4,8}(_[a-z]\w+)\[", source, re.MULTILINE))
    assert capability == 80 or {each["name"] for each in compiled} == launched
    assert [each for each in compiled if each["spilled"] or each["serial"]] == []
    assert [each for each in compiled if each["shared"] > SHARED_BYTES[capability]] == []


def test_all_tiles_give_the_tensor_cores_their_inputs_in_one_order(compiled):
    """Triton permutes a product's inputs by its operands' widths. Row invariance needs the same in every tile."""
    widths = defaultdict(set)
    for each in compiled:
        if each["name"].startswith(("_linear", "_attend")):
            widths[each["name"][:7], each["kind"]].add(max(each["operand_widths"], default=2))
    assert {name for name, _ in widths} == {"_linear", "_attend"}
    assert {kind: found for kind, found in widths.items() if len(found) > 1} == {}


def test_few_sizes_of_pass_compile_anything_anew(compiled):
    assert {each["rows"] for each in compiled if each["case"] == "Qwen3-8B"} == {1, 32, 64, 1024}
