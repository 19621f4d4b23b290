import json
import re
import runpy
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_benchmark_fills_the_table_in_the_docs(tmp_path, monkeypatch):
    page = Path(shutil.copy(ROOT / "docs/gpu.md", tmp_path))
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    shape = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1} | heads
    sizes = ["--context", "4", "--tokens", "2", "--rounds", "1", "--bandwidth", "1", "--shape", json.dumps(shape)]
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--write", str(page), *sizes])
    runpy.run_path(str(ROOT / "benchmarks/gpu.py"), run_name="__main__")
    text = page.read_text()
    assert text.startswith("# GPUs")
    assert len(re.findall(r"\| [\d.]+ \| \d+% \| [\d.]+x \| -?[\d.]+x \|\n", text)) == 3
