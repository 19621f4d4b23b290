#!/usr/bin/env bash
# Runs the tests with each dependency at its lower bound, but for PyTorch, which is left as the environment has it.
# Usage: lowest.sh PYTHON [pytest's arguments]
set -euo pipefail
python=$1
cd "$(dirname "$0")/../.."

mkdir -p build
"$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
    | sed -E 's/>=([^,]*).*/==\1/' >build/lowest.txt
"$python" -m pip install --quiet --requirement build/lowest.txt --editable '.[train,transformers]' \
    anthropic compressed-tensors hypothesis jsonschema ollama openai peft pexpect pyte pytest pytest-xdist
# The tests that are left out need extras that have bounds of their own, or take as the truth how the newest
# transformers renders a template.
"$python" -m pytest --ignore=tests/{evaluation,release,server/test_{cluster,page,schema}.py} \
    --deselect tests/text/test_against_transformers.py::test_templates_render_alike "${@:2}"
