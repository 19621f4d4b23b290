"""`make demo`: examples/demo.py, with only the packages that the Makefile installs for it."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGES = set(re.search(r"(?m)^DEMO_PACKAGES := (.+)", (ROOT / "Makefile").read_text())[1].split())
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEEDS = r".*\nplain +[\d.]+ tokens/s\nspeculative +[\d.]+ tokens/s.*\nratio.*\n\n"


def installed_with(names):
    """These distributions and all that pip would install with them."""
    needed = {
        canonicalize_name(requirement.name)
        for name in names
        for requirement in map(Requirement, requires(name) or ())
        if not requirement.marker or requirement.marker.evaluate({"extra": ""})
    }
    return names if needed <= names else installed_with(names | needed)


def test_the_demo_installs_only_dependencies_of_the_package_and_no_pytorch():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(each).name for each in dependencies} >= PACKAGES
    assert not {"torch", "transformers"} & installed_with(PACKAGES)


@pytest.mark.slow
def test_the_demo_compares_both_cases_with_no_other_package():
    """A module whose entry in `sys.modules` is None cannot be imported."""
    allowed = installed_with(PACKAGES) | {"foredraft"}
    absent = [
        module
        for module, distributions in packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, distributions)) and module not in sys.stdlib_module_names
    ]
    assert "torch" in absent
    script = f"import runpy, sys; sys.modules |= dict.fromkeys({absent}); runpy.run_path('demo.py', {{}}, '__main__')"
    command = [sys.executable, "-c", script, "--model", MODEL]
    done = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert re.search(f"Typical case{SPEEDS}Best case{SPEEDS}The texts are identical", done.stdout)
