import inspect
import json
import shutil
from dataclasses import fields, replace

import pytest

from foredraft import LLM, SamplingParams, SMCParams, StructuredOutputsParams, TreeSettings
from foredraft.cli.options import model_options, sampling_options

GREEDY = SamplingParams(temperature=0, max_tokens=12)
TAIL_LIMITS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}


@pytest.fixture
def generate(command, cli_model):
    common = ["--model", cli_model, "--method", "lookup", "--max-context", 512, "--temperature", 0, "--max-tokens", 12]
    return lambda *arguments, **streams: command("generate", *common, *arguments, **streams)


def user(text):
    return {"role": "user", "content": text}


def records(outcome):
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_text_goes_to_stdout_and_figures_to_stderr(generate, library):
    (expected,) = library.chat([{"role": "system", "content": "Be brief."}, user("Hello")], GREEDY)
    status, out, err = generate("Hello", "--system", "Be brief.")
    assert (status, out) == (0, expected.text + "\n")
    assert f"prompt {expected.stats.prompt_tokens} tokens" in err
    assert f"reply {len(expected.token_ids)} tokens" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_raw_text_from_standard_input(generate, library, encoding):
    (record,) = records(generate("--raw", "--json", stdin="你好\r\nx\r\n".encode(encoding)))
    assert record["token_ids"] == library.generate("你好\nx", GREEDY)[0].token_ids
    assert record["stats"]["prompt_tokens"] == 8


def test_samples_and_logprobs(generate, library):
    expected = library.chat([user("Hi")], replace(GREEDY, temperature=1, seed=-5, n=2, **TAIL_LIMITS))
    found = records(generate("Hi", "--json", "-n", 2, "--logprobs", 3, "--temperature", 1, "--seed", -5))
    assert [(record["index"], record["text"]) for record in found] == [(each.index, each.text) for each in expected]
    assert [len(entry["top"]) for entry in found[0]["logprobs"]] == [3] * len(expected[0].token_ids)


@pytest.mark.parametrize(
    ("own", "expected", "shown"),
    [
        ({}, {"temperature": 0.8, **TAIL_LIMITS}, "temperature 0.8, top-k 40, top-p 0.95, min-p 0.05"),
        ({"temperature": 2}, {"temperature": 2, **TAIL_LIMITS}, "temperature 2, top-k 40, top-p 0.95, min-p 0.05"),
        ({"top_k": 64}, {"temperature": 1, "top_k": 64}, "temperature 1, top-k 64"),
    ],
)
def test_the_commands_limit_the_tail_unless_the_model_does(command, cli_model, library, tmp_path, own, expected, shown):
    model = shutil.copytree(cli_model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(own))
    (result,) = library.chat([user("Hi")], SamplingParams(max_tokens=30, seed=1, **expected))
    options = ["--model", model, "--method", "plain", "--cache-tokens", 256, "--max-tokens", 30, "--seed", 1]
    for outcome in (command("generate", "Hi", *options), command("chat", *options, stdin=b"Hi")):
        assert outcome.out == result.text + "\n"
        assert f"| {shown} | context 256]" in outcome.err


def test_what_is_taken_from_standard_input_is_said_and_has_a_limit(generate, monkeypatch):
    assert "7 bytes of standard input go before the prompt; --no-stdin" in generate("Hi", stdin=b"second\n").err
    assert "standard input" not in generate("Hi", "--no-stdin", stdin=b"second\n").err + generate("Hi").err
    monkeypatch.setattr("foredraft.data.text.MAX_TEXT_BYTES", 5)
    assert "standard input is over the limit" in generate("Hi", stdin=b"second\n").err


def test_json_output_has_no_nan(generate, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Hi", "score": NaN, "sizes": [1e999, -Infinity]}')
    (record,) = records(generate("--prompts", tmp_path / "a.jsonl", "--json"))
    assert record["input"] == {"prompt": "Hi", "score": None, "sizes": [None, None]}


def test_a_file_is_answered_in_order_with_every_turn(generate, library, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text('{"turns": ["one", "two"]}\n{"prompt": "three"}\n')
    first, third = library.chat([[user("one")], [user("three")]], GREEDY)
    (second,) = library.chat([user("one"), {"role": "assistant", "content": first.text}, user("two")], GREEDY)
    found = [(each["prompt"], each["turn"], each["text"]) for each in records(generate("--prompts", file, "--json"))]
    assert found == [(0, 0, first.text), (0, 1, second.text), (1, 0, third.text)]
    assert generate("--prompts", file).out == f"{first.text}\n\n{second.text}\n\n{third.text}\n"


def test_a_prompt_that_is_too_long_is_named_before_any_is_answered(generate, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_text("short\n" + "x" * 600)
    status, out, err = generate("--prompts", file)
    assert (status, out) == (1, "")
    assert err.startswith("error: prompt 2: ")


def test_another_template(generate, library, tmp_path):
    file = tmp_path / "template.jinja"
    file.write_text("{{ messages[0].content }}{{ mark }}")
    outcome = generate("Hi", "--chat-template", file, "--chat-template-kwargs", '{"mark": "!"}')
    assert outcome.out == library.generate("Hi!", GREEDY)[0].text + "\n"


def test_a_schema_is_given_inline_or_in_a_file(generate, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text('{"const": [1, 2]}', encoding="utf-8-sig")
    assert generate("Hi", "--json-schema", file).out == "[1, 2]\n"
    assert generate("Hi", "--json-schema", '{"const": "x"}').out == '"x"\n'


def test_options_reach_the_settings_of_the_same_name():
    plain = {"temperature": 0.1, "top_p": 0.2, "top_k": 3, "min_p": 0.4, "seed": 5, "speculate": False}
    plain |= {"presence_penalty": 0.6, "frequency_penalty": 0.7, "repetition_penalty": 0.8}
    plain |= {"max_tokens": 10, "min_tokens": 9, "stop": ["a"], "stop_token_ids": [1]}
    assert sampling_options(**plain, logit_bias=["7=-2"]) == SamplingParams(**plain, logit_bias={7: -2})
    assert sampling_options(ignore_eos=True).ignore_eos
    assert sampling_options(choice=["a"]).structured_outputs == StructuredOutputsParams(choice=["a"])
    loader = model_options(model="m", method="tree", tree_rows=7, tree_width=2)
    assert loader.config.method == TreeSettings(rows=7, width=2)


def test_every_setting_has_an_option():
    elsewhere = {"smc", "n", "logprobs", "prompt_logprobs", "structured_outputs"}
    assert {field.name for field in fields(SamplingParams)} - elsewhere <= set(
        inspect.signature(sampling_options).parameters
    )
    defaults = {name: parameter.default for name, parameter in inspect.signature(LLM).parameters.items()}
    assert vars(model_options(model="m").config) == defaults | {"model": "m", "lookup_memory": True}
    smc = sampling_options(particles=3, smc_threshold=0.25, smc_power=2, smc_max_lag=7, smc_guard=0).smc
    assert smc == SMCParams(particles=3, threshold=0.25, power=2, max_lag=7, guard=0)
    assert sampling_options(smc_guard=0.9).smc == SMCParams(guard=0.9)


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b"", "prompt is empty"),
        ([" "], b"", "prompt is empty"),
        ([], b"caf\xe9\x81", "save it as UTF-8"),
        (["Hi", "--temperature", "nan"], b"", "temperature must be"),
        (["Hi", "--max-tokens", "-1"], b"", "max_tokens must be"),
        (["Hi", "--max-tokens", "many"], b"", "--max-tokens"),
        (["Hi", "--colour"], b"", "--colour"),
        (["Hi", "there"], b"", "there"),
        (["Hi", "--logit-bias", "7"], b"", "42=-100"),
        (["Hi", "--logprobs", "1"], b"", "add --json"),
        (["Hi", "--raw", "--system", "x"], b"", "leave out --system"),
        (["Hi", "--tree-rows", "4"], b"", "--method tree"),
        (["Hi", "--regex", "a", "--json-object"], b"", "exactly one"),
        (["Hi", "--grammar", "missing.lark"], b"", "missing.lark"),
        (["Hi", "--chat-template-kwargs", "[]"], b"", "JSON object"),
        (["Hi", "--prompts", "file.txt"], b"", "give one of them"),
        (["--stdin", "--prompts", "turns.jsonl"], b"", "both --stdin and --prompts"),
        (["--prompts", "missing\x1b[2J\n.txt"], b"", r"missing\x1b[2J .txt"),
        (["--prompts", "turns.jsonl", "--raw"], b"", "prompt 1 is a conversation"),
    ],
)
def test_bad_input_is_one_line_before_the_model_loads(command, monkeypatch, tmp_path, arguments, stdin, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "turns.jsonl").write_text('{"turns": ["one", "two"]}')
    status, out, err = command("generate", "--model", tmp_path / "no-model", *arguments, stdin=stdin)
    assert (status != 0, out, err.count("\n")) == (True, "", 1)
    assert message in err


def test_a_notice_is_one_line(generate, tmp_path):
    file = tmp_path / "prompts.json"
    file.write_text(json.dumps([{"conversations": [{"from": role, "value": "Hi"}]} for role in ("gpt", "human")]))
    status, _, err = generate("--prompts", file, "--json")
    assert status == 0
    assert len([line for line in err.splitlines() if line.startswith("note: ") and "left out 1" in line]) == 1
