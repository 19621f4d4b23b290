"""The defaults that follow the hardware and the time."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from engines import greedy, outcome
from tiny import save_tiny_model
from training import train_arguments

from foredraft import LLM
from foredraft.cli import run
from foredraft.models.source import ModelSource
from foredraft.train import pipeline
from foredraft.train.recipes.dflash import BlockRecipe
from foredraft.train.recipes.flexdraft import FlexRecipe
from foredraft.train.settings import LearningSettings
from foredraft.train.sizing import Sizer
from foredraft.train.trainer.distributed import Processes

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
MODELS = {"8B": (4096, 12288, 36, 32, 8, 128, 151936), "135M": (576, 1536, 30, 9, 3, 64, 49152)}
WEIGHTS = {"8B": 8.2e9, "135M": 135e6}
H100, RTX_4090, SMALL_GPU, CPU = (3e14, 84e9), (6.5e13, 25e9), (2e13, 8e9), (220e9, None)
UNSET = dict.fromkeys(["init", "layers", "mlp_size", "block_size", "batch", "learning_rate"])
LEARNING = LearningSettings(method="dflash", calibration="previous", bits=16, seed=0, **UNSET)


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    folder, specs = save_tiny_model(tmp_path_factory.mktemp("config"), "qwen3"), {}
    config = json.loads((folder / "config.json").read_text()) | {"layer_types": None}
    for name, sizes in MODELS.items():
        own = dict(zip(SIZES.split(), sizes, strict=True), tie_word_embeddings=name == "135M")
        (folder / "config.json").write_text(json.dumps(config | own))
        specs[name] = ModelSource(folder).config
    return specs


@pytest.fixture
def choose(specs, tmp_path):
    def choose(model, machine, hours, *, keeps_shape=False, most_blocks=math.inf, **given):
        def recipe(learning):
            kind = FlexRecipe if learning.method == "flexdraft" else BlockRecipe
            return kind(learning, tmp_path, SimpleNamespace(config=specs[model]), None)

        flops, gpu_bytes = machine
        bits = {None: 16, "int8": 8.5, "int4": 4.5} if gpu_bytes else {}
        sizer = Sizer(
            target=specs[model],
            size_of=recipe,
            seconds=hours * 3600,
            most_blocks=most_blocks,
            processes=1,
            flops=flops,
            gpu_bytes=gpu_bytes,
            target_bytes={name: WEIGHTS[model] * each / 8 for name, each in bits.items()},
        )
        choice = sizer.choose(replace(LEARNING, **given), keeps_shape=keeps_shape)
        return choice, recipe(choice.learning)

    return choose


def outline(choice):
    return choice.learning.layers, choice.learning.block_size, choice.learning.batch, choice.quantize


@pytest.mark.parametrize(
    ("model", "machine", "hours", "method", "expected"),
    [
        ("135M", CPU, 100, "d2sd", (None, None, 384, None)),
        ("8B", CPU, 100, "flexdraft", (None, None, 384, None)),
        ("135M", H100, 0.5, "d2sd", (5, 16, 4096, None)),
        ("8B", H100, 6, "dflash", (5, 16, 512, None)),
        ("8B", H100, 6, "flexdraft", (10, 16, 512, None)),
        ("8B", H100, 0.5, "dflash", (2, 8, 512, None)),
        ("8B", RTX_4090, 6, "d2sd", (3, 16, 256, "int4")),
        ("8B", RTX_4090, 6, "flexdraft", (6, 16, 256, "int4")),
        ("8B", RTX_4090, 0.5, "dflash", (None, None, 512, "int8")),
    ],
)
def test_the_shape_follows_the_hardware_and_the_time(choose, model, machine, hours, method, expected):
    choice, _ = choose(model, machine, hours, method=method)
    assert outline(choice) == expected
    assert choice.on_gpu == (machine != CPU)


def test_the_papers_layout_is_that_of_the_published_drafter_for_qwen3_8b(choose):
    _, recipe = choose("8B", H100, 6, calibration="none")
    config = recipe.config(SimpleNamespace(prefix_base=0))
    assert [config[name] for name in SIZES.split()] == [4096, 12288, 5, 32, 8, 128, 151936]
    assert (config["block_size"], config["dflash_config"]["target_layer_ids"]) == (16, [1, 9, 17, 25, 33])
    assert recipe.layers == [1, 9, 17, 25, 33, 35]


def test_few_prompts_get_a_small_drafter_and_enough_steps(choose):
    assert outline(choose("135M", H100, 1, most_blocks=600_000)[0]) == (None, None, 512, None)


def test_what_the_user_or_an_earlier_start_chose_stands(choose):
    assert outline(choose("8B", H100, 6, layers=7, batch=100)[0]) == (7, 16, 100, None)
    assert outline(choose("8B", H100, 6, keeps_shape=True)[0]) == (None, None, 512, None)
    begun = {"layers": 3, "block_size": 16, "batch": 512, "papers_layout": True}
    assert outline(choose("8B", RTX_4090, 0.1, keeps_shape=True, **begun)[0]) == (3, 16, 512, "int4")


def test_a_target_that_cannot_fit_leaves_the_gpu_to_the_drafter(choose):
    choice, _ = choose("8B", SMALL_GPU, 6)
    assert (choice.on_gpu, choice.quantize) == (False, None)


def test_a_run_that_began_on_a_gpu_keeps_its_shape_on_a_cpu(tmp_path, monkeypatch):
    """Only the GPU's memory is pretended, so the engine and the drafter stay on the CPU."""
    monkeypatch.setenv("FOREDRAFT_CACHE", "off")
    model, out = save_tiny_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=8), tmp_path / "out"
    arguments = train_arguments(model, out, prompts=12)
    del arguments[(at := arguments.index("--batch")) : at + 2]
    with monkeypatch.context() as patch:
        patch.setattr(Processes, "gpu_bytes", lambda self: 24e9)
        patch.setattr(Processes, "flops", lambda self: 1e14)
        patch.setattr(pipeline, "fit", Mock(side_effect=KeyboardInterrupt))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert run([*arguments, "--epochs", "1e5"]) == 130
    assert run([*arguments, "--epochs", "0.1"]) == 0
    config = json.loads((out / "config.json").read_text())
    assert [config[name] for name in SIZES.split()[1:5]] == [2 * 32, 5, 4, 2]
    assert (config["block_size"], config["foredraft"]["training"]["batch"]) == (16, 4096)
    assert config["dflash_config"]["target_layer_ids"] == [1, 2, 3, 4, 5]
    plain, drafted = (LLM(model, **each).generate("a", greedy(20))[0] for each in ({"method": "plain"}, {"draft": out}))
    assert outcome(drafted) == outcome(plain)


def test_an_earlier_runs_device_does_not_stick(monkeypatch):
    with monkeypatch.context() as patch:
        AcceleratorState._reset_state(reset_partial_state=True)
        patch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
        assert PartialState().device.type == "meta"
    assert Processes("cpu", torch.get_num_threads(), None).device.type == "cpu"
