"""The imports have no circles, and inference on the CPU starts quickly because it imports only what it uses."""

import os
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest
from gguf_files import convert
from serving import command

from foredraft.models.source import ModelSource

FRAMEWORKS = {"torch", "transformers"}
LIBRARY = """
import sys
from foredraft import LLM, SamplingParams, StructuredOutputsParams

params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="yes"))
with LLM(sys.argv[1], draft=sys.argv[1], device="cpu") as llm:
    print(llm.chat([{"role": "user", "content": "Hi"}], params)[0].text)
"""


@pytest.fixture(scope="module", params=["safetensors", "gguf"])
def model(request, target, tmp_path_factory):
    return target if request.param == "safetensors" else convert(target, tmp_path_factory.mktemp("gguf") / "a.gguf")


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Returns the names of the modules that the test's child processes have imported."""
    log = tmp_path / "imports.txt"
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nlog = open({str(log)!r}, 'a', buffering=1)\n"
        "sys.addaudithook(lambda event, details: event == 'import' and print(details[0], file=log))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda: set(log.read_text().split())


def output(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_no_module_imports_itself_through_others():
    """Imports inside functions and for type checking count too. `static_order` raises an error that lists a circle."""
    graph = grimp.build_graph("foredraft", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("foredraft.errors") < order.index("foredraft.llm")


def test_the_help_loads_no_back_end(imported):
    assert "generate" in output("-m", "foredraft", "--help")
    assert imported() & {"foredraft.runtime.config", "foredraft.ops.protocol", "numpy"} == {"foredraft.runtime.config"}


@pytest.mark.slow_unless(model=["safetensors"])
def test_the_library(model, imported):
    assert output("-c", LIBRARY, model) == "yes\n"
    assert imported() & {"llguidance", *FRAMEWORKS} == {"llguidance"}


@pytest.mark.slow_unless(model=["gguf"])
def test_generate(model, imported):
    options = ["--draft", model, "--quantize", "int8", "--regex", "yes"]
    assert output("-m", "foredraft", "generate", "Hi", "-m", model, *options) == "yes\n"
    assert imported() & {"llguidance", *FRAMEWORKS} == {"llguidance"}


@pytest.mark.slow_unless(model=["safetensors"])
def test_serve(model, imported):
    with command(model, "--device", "cpu") as server:
        assert server.chat(extra={"guided_regex": "yes"}).choices[0].message.content == "yes"
    assert imported() & {"llguidance", *FRAMEWORKS} == {"llguidance"}


@pytest.mark.slow
def test_a_cached_model_with_its_trained_drafter_needs_no_other_commands_libraries(imported):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ModelSource(name).weights()
    assert output("-m", "foredraft", "generate", "Hi", "-m", name, "--quantize", "int8", "--max-tokens", 3).strip()
    unused = {"fastapi", "huggingface_hub.hf_api", "llguidance", "matplotlib", "rich", *FRAMEWORKS}
    assert imported() & {"tokenizers", *unused} == {"tokenizers"}
