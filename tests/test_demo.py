"""examples/demo.py, which `make demo` runs."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SPEEDS = r".*\nplain +[\d.]+ tokens/s\nspeculative +[\d.]+ tokens/s.*\nratio.*\n\n"


def test_the_demo_shows_the_speeds_of_both_cases_and_compares_the_texts(target):
    command = [sys.executable, ROOT / "examples/demo.py", "--model", target]
    output = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    assert re.search(f"Typical case{SPEEDS}Best case{SPEEDS}The texts are identical", output)
