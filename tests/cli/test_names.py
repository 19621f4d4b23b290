"""Saying it once: the model as the first argument, short names, Ollama's names and the configuration file."""

import json
import subprocess
import sys

import pytest
from fake_hub import NAME
from gguf_files import save_tiny_gguf
from ollama_store import add_model

from foredraft.checkpoints.catalog import full_name
from foredraft.errors import ForedraftError

SHORT = "--max-tokens", 2, "--json", "--no-stdin"


@pytest.fixture
def answer(command):
    def call(*arguments):
        done = command("generate", *SHORT, *arguments)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return call


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv("FOREDRAFT_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "foredraft").mkdir()
    return tmp_path / "foredraft/config.toml"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


def test_the_model_may_come_first(answer, command, target):
    lines = [("-m", target, "Hi"), ("Hi", f"--model={target}"), ("Hi", f"-m{target}"), (target, "Hi")]
    lines += [("--system", "", target, "--seed", 1, "--", "Hi")]
    assert len({str(answer("--temperature", 0, *line)["token_ids"]) for line in lines}) == 1
    assert command("chat", target, "--max-tokens", 1, stdin=b"Hi\n").status == 0
    assert "--model" in command("generate", "Why is it so?").err


def test_a_downloaded_model_has_short_names(answer, command, hub, monkeypatch, tmp_path):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "own"))  # Other tests leave packed models in the shared one.
    assert "lists no such model" in command("generate", "model", "Hi").err
    assert command("pull", f"https://huggingface.co/{NAME}/tree/main").status == 0
    hub.requests.clear()
    for name in ("model", "MODEL", "model:latest", f"hf.co/{NAME}", f"https://huggingface.co/{NAME}?library=x"):
        answer(name, "Hi")
    assert f"Did you mean {NAME}?" in command("generate", "modle", "Hi").err
    assert not hub.requests
    assert command("rm", "model", "--yes").status == 0
    assert "no models on disk" in command("models").err


def test_a_short_name_must_mean_one_model():
    names = ["a/x", "b/x", "a/y-GGUF:Q4_0", "qwen3:8b", "qwen3:latest", "c/z/z.gguf"]
    wanted = ["A/X", "y-gguf", "a/y-gguf", "y-GGUF:q4_0", "qwen3", "qwen3:8B", "z", "y"]
    assert [full_name(each, names) for each in wanted] == [*map(names.__getitem__, (0, 2, 2, 2, 4, 3, 5)), None]
    with pytest.raises(ForedraftError, match="could be a/x or b/x"):
        full_name("x", names)


def test_a_model_of_ollamas_runs_as_its_modelfile_says(answer, command, store, tmp_path):
    gguf = save_tiny_gguf(tmp_path / "gguf", max_position_embeddings=2048)
    add_model(store, "library/tiny/latest", gguf)
    add_model(store, "me/pirate/v1", gguf, system="Arr. " * 80, params={"temperature": 0, "top_k": 5, "num_ctx": 9})
    pirate, told = answer("me/pirate:v1", "Hi"), answer(gguf, "Hi", "--system", "Arr. " * 80, "--temperature", 0)
    assert (pirate["token_ids"], pirate["stats"]["prompt_tokens"]) == (
        told["token_ids"],
        told["stats"]["prompt_tokens"],
    )
    assert (pirate["settings"]["temperature"], pirate["settings"]["top_k"]) == (0, 5)
    own = [answer(name, "Hi", "--system", "No.")["stats"]["prompt_tokens"] for name in ("pirate", "tiny")]
    assert own[0] == own[1]
    assert {"me/pirate:v1", "tiny:latest"} <= set(command("models").out.split())
    assert "`ollama pull tiny:8b`" in command("generate", "tiny:8b", "Hi").err
    command("rm", "tiny", "--yes")
    answer("tiny", "Hi")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "not valid JSON"),
        ('{"layers": 7}', "damaged"),
        ('{"layers": [{"mediaType": "a.model", "digest": "../../x"}]}', "damaged"),
        ('{"layers": null}', "has no GGUF file"),
    ],
)
def test_a_bad_manifest_is_named_and_hides_no_other_model(command, store, tmp_path, content, words):
    gguf = save_tiny_gguf(tmp_path / "gguf")
    add_model(store, "library/good/latest", gguf)
    add_model(store, "library/bad/latest", gguf).write_text(content)
    assert words in command("generate", "bad", "Hi").err
    assert "good:latest" in command("models").out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_an_alias_and_that_the_shared_defaults(answer, config, target, encoding):
    config.write_text(
        f"""model = "warm"\r\ntemperature = 0.1\ntop-k = 3\ntop_p = 0.5\nport = 1\nsystem = "Be brief."
        [generate]\ntop_k = 4\n[chat]\ntop_k = 5
        [models]\nplain = "{target}"
        [models.warm]\nmodel = "{target}"\ntemperature = 2\nstop = "zzz"\nchat_template_kwargs = {{ a = 1 }}""",
        encoding,
    )

    def settings(*arguments):
        return [answer(*arguments)["settings"][name] for name in ("temperature", "top_k", "top_p")]

    assert settings("Hi") == settings("warm", "Hi") == settings("--raw", "Hi") == [2, 4, 0.5]
    assert settings("plain", "Hi") == settings(target, "Hi") == [0.1, 4, 0.5]
    assert settings("warm", "Hi", "--temperature", 0.7, "--top-k", 9) == [0.7, 9, 0.5]


def test_one_argument_is_the_model_only_if_it_names_one(command, config, target, cli_model):
    config.write_text(f'model = "{target}"\n[models]\nlong = "{cli_model}"')
    contexts = [command("generate", word, "--max-tokens", 1, stdin=b"Hi").err for word in ("long", "short")]
    assert ["context 32768" in each for each in contexts] == [True, False]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("temprature = 1", "sets 'temprature', which is no option; did you mean temperature?"),
        ("[chat]\nport = 1", "[chat] in"),
        ("[models.a]\nnothing = 1", "[models.a] in"),
        ("temperature = 'hot'", "temperature in"),
        ("max_tokens = 1.5", "max_tokens in"),
        ("seed = [1, 2]", "it takes one value"),
        ("models = 3", "must be a table"),
        ("a = ", "not valid TOML"),
        ("a = " + "[" * 9999, "not valid TOML"),
    ],
    ids=range(9),
)
def test_a_mistake_in_the_file_is_named(command, config, target, content, words):
    config.write_text(content)
    done = command("generate", target, "Hi")
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert words in done.err
    assert str(config) in done.err


def test_other_programs_commands_get_ours(command):
    assert "use `foredraft chat MODEL`" in command("run", "qwen3").err
    assert "use `foredraft models`" in command("list").err


def test_a_mistyped_command_in_a_pipe_gets_a_notice(command, target):
    assert "there is no command /halp" in command("chat", target, "--max-tokens", 1, stdin=b"/halp\n").err


def test_a_system_prompt_outlives_the_command_until_rm(command, cli_model, tmp_path, monkeypatch):
    def reused():
        line = [
            sys.executable,
            "-m",
            "foredraft",
            "generate",
            cli_model,
            "Hi",
            "--system",
            "a" * 1000,
            *map(str, SHORT),
        ]
        return json.loads(subprocess.check_output(line))["stats"]["cached_tokens"]

    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path))
    assert [reused(), reused()] == [0, 1008]
    assert "prefixes" in command("models").out
    assert command("rm", cli_model).status == 0
    assert not [*tmp_path.glob("prefixes/*/")]


@pytest.mark.parametrize(
    ("arguments", "package", "extra"),
    [
        (["generate", "Hi", "--device", "cuda"], "torch", "gpu"),
        (["train", "--out", "nowhere"], "torch", "train"),
        (["eval", "--task", "gsm8k"], "lm_eval", "eval"),
    ],
)
def test_a_missing_package_is_named_with_its_extra(target, tmp_path, arguments, package, extra):
    script = f"import sys; sys.modules[{package!r}] = None; from foredraft.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments, "-m", target], capture_output=True, cwd=tmp_path, input=b""
    )
    assert done.stderr.decode().endswith(f"needs {package}; run `pip install 'foredraft[{extra}]'`.\n")


def test_a_gpu_that_goes_unused_for_lack_of_pytorch_gets_a_notice(target):
    script = """import sys; sys.modules['torch'] = None
from foredraft.runtime import devices; devices.has_nvidia_driver = lambda: True
from foredraft.cli import main; main()"""
    line = [sys.executable, "-c", script, "generate", target, "Hi", *map(str, SHORT)]
    notice = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert notice == "note: Running on the CPU. A GPU needs torch; run `pip install 'foredraft[gpu]'`.\n"
