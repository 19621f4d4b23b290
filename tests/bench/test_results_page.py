"""`make bench`: its page from recorded timings, and a suite run beside an imitation of llama.cpp's server."""

import importlib
import json
import re
import shutil
import socket
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from gguf_files import save_tiny_gguf
from tiny import save_tiny_model

from foredraft.bench.contender import Attempt, Reply
from foredraft.bench.settings import BenchSettings, parse_method, parse_peer
from foredraft.bench.store import Case, Store
from foredraft.data.journal import to_json
from foredraft.data.prompts import Prompt
from foredraft.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
PLAIN, SPECULATIVE = "llama.cpp Q8_0", "llama.cpp Q8_0, speculative"
SERVER = f"""#!{sys.executable}
import sys
if "--version" in sys.argv:
    print("version: 7 (imitation)")
    sys.exit()
sys.path.insert(0, {str(ROOT / "tests")!r})
from bench.mock_peer import MockPeer
MockPeer(int(sys.argv[sys.argv.index("--port") + 1])).serve_forever()
"""


@pytest.fixture
def results(monkeypatch):
    """Imports a module of the package, which is not installed."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.results.{name}")


@pytest.fixture
def make_bench(results, tmp_path, capsys):
    def run(*arguments, status=0):
        places = ["--out", tmp_path / "out", "--page", tmp_path / "results.md"]
        returned = results("__main__").main(list(map(str, [*arguments, *places])))
        said = capsys.readouterr().err
        assert returned == status, said
        return said if status else " ".join((tmp_path / "results.md").read_text().split())

    return run


def reply(decode, prompt, text):
    """Eleven tokens after a prompt of 100, at these speeds."""
    return Reply(sent=0, arrivals=[100 / prompt + n / decode for n in range(11)], text=text, prompt_tokens=100)


def record_int8(results, folder, finished):
    by_category = {
        "code": {"plain": reply(10, 200, "a"), "auto": reply(40, 200, "a")},
        "poems": {"plain": reply(10, 200, "b"), "auto": reply(8, 200, "c")},
    }
    peers = {PLAIN: reply(5, 400, "a"), SPECULATIVE: reply(20, 100, "a")}
    settings = BenchSettings(
        methods=[parse_method(name, {"model": "m"}) for name in ("plain", "auto")],
        peers=[parse_peer("http://127.0.0.1:1")],
        prompts=[Prompt((name,), category=name) for name in by_category],
        max_tokens=11,
    )
    store = Store(folder / "greedy", settings)
    store.begin({name: {"pass_bytes": 2 * 10**9, "backend": "cpu"} for name in ["plain", "auto", *peers]}, [None] * 2)
    for index, ours in enumerate(by_category.values()):
        attempts = {name: Attempt([[each]]) for name, each in (ours | peers).items()}
        store.cases.add(Case(concurrency=1, repeat=0, prompts=[index], attempts=attempts))
    facts = {"engine": "llama.cpp", "version": "7", "command": "llama-server", "batches": True}
    terms = {"model": "m", "source": "question.jsonl", "runs": ["greedy"], "missing": {}}
    terms["peers"] = dict.fromkeys(peers, facts)
    results("suites").Record(terms, "abc", [30e9, 40e9], finished).write(folder)


def test_only_the_parts_of_finished_suites_are_refilled(results, make_bench, tmp_path):
    record_int8(results, tmp_path / "out/int8", "2026-01-01")
    record_int8(results, tmp_path / "out/int4", None)
    parts = ("speeds int8", "limits int8", "speeds int4", "limits int8 int4")
    (tmp_path / "results.md").write_text("".join(f"Prose.\n<!-- {part} -->\nold\n<!-- end -->\n" for part in parts))
    page = make_bench("--draw")
    # auto makes 20 tokens in 10 / 40 + 10 / 8 seconds. Ratios are to the best peer.
    assert "| auto | 13.3 | 0.67x ±1.13 | 200 | 0.50x | | 1/2 |" in page
    assert f"| {SPECULATIVE} | **20.0** | 1.00x | 100 | 0.25x | | 2/2 |" in page
    assert "| int8 | 40.0 | 2.00 | 20.0 | 50% | 67% |" in page
    assert "question.jsonl. Replies of up to 11 tokens: 2 at concurrency 1." in page
    assert re.findall(r"<!-- ([\w ]+) --> old", page) == list(parts[2:])
    assert page.count("Prose.") == len(parts)
    assert make_bench("--draw") == page


def test_the_published_page_has_a_table_for_every_suite(results):
    parts = results("page")._PART.findall((ROOT / "docs/results.md").read_text())
    tabulated = [names for _, kind, names, _ in parts if kind in ("speeds", "loads")]
    assert sorted(tabulated) == sorted(results("suites").SUITES)


def test_without_a_finished_suite_the_page_is_kept(make_bench, tmp_path):
    (tmp_path / "results.md").write_text("old")
    assert "no suite has finished" in make_bench("--draw", status=1)
    assert (tmp_path / "results.md").read_text() == "old"


@pytest.mark.slow
def test_a_suite_runs_beside_a_server_that_it_starts_and_stops(results, make_bench, tmp_path, monkeypatch, serve):
    suites, model = results("suites"), str(save_tiny_model(tmp_path / "tiny"))
    monkeypatch.setattr(results("run"), "model_name", lambda size: model)
    monkeypatch.setattr(results("run"), "PROBE_BYTES", 2**20)
    small = {"methods": ("plain", "auto"), "prompts": {1: 2, 2: 2}, "max_tokens": 4}
    servers = suites.LLAMA_Q8_0, suites.VLLM
    monkeypatch.setitem(
        suites.SUITES, "methods", suites.Suite(**vars(suites.SUITES["methods"]) | small | {"servers": servers})
    )
    (tmp_path / "1.7B-Q8_0.gguf").touch()
    (tmp_path / "llama-server").write_text(SERVER)
    (tmp_path / "llama-server").chmod(0o755)
    squatter = serve()
    parts = ("loads methods", "commands methods")
    (tmp_path / "results.md").write_text("".join(f"<!-- {part} -->\n<!-- end -->\n" for part in parts))
    command = ["methods", "--llama", tmp_path, "--gguf", tmp_path, "--port", squatter.server_port]
    assert "give another --port" in make_bench(*command, status=1)
    assert not squatter.bodies
    squatter.shutdown()
    squatter.server_close()

    before = psutil.Process().children()
    page = make_bench(*command)
    assert psutil.Process().children() == before
    tables = re.search(r"<!-- loads methods -->(.*?)<!-- end -->", page)[1]
    assert re.findall(r"Temperature [\d.]+", tables) == ["Temperature 0", "Temperature 0.7"]
    assert len(re.findall(r"\| auto (?:\| [^|]*){5}\| 4/4 \|", tables)) == 2
    assert "vLLM is left out: `VLLM_VENV` was not given" in tables
    assert "built-in prompts" in tables
    assert "(version: 7 (imitation)) llama-server -m 1.7B-Q8_0.gguf -t 2 -np 2" in page
    assert str(tmp_path) not in page

    assert make_bench(*command) == page
    assert "give --fresh" in make_bench(*command, "--without", "llama.cpp", status=1)
    assert "max_tokens was 4, is now 5" in make_bench(*command, "--max-tokens", 5, status=1)


def two_free_ports():
    """The first of two adjacent ports, below those that the system hands to clients."""
    for port in range(20_000, 30_000, 2):
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port
    raise OSError("no two adjacent ports are free")


@pytest.mark.slow
def test_a_peer_speculates_as_was_fastest_in_its_sweep(results, make_bench, tmp_path, monkeypatch):
    monkeypatch.setattr(results("run"), "PROBE_BYTES", 2**20)
    suites = results("suites")
    monkeypatch.setitem(suites.SUITES, "MoE-Q4_K_M", suites.Suite(size="MoE", gguf="Q4_K_M"))
    shutil.copy(save_tiny_gguf(tmp_path / "tiny"), tmp_path / "3B-Q4_K_M.gguf")
    (tmp_path / "135M-Q8_0.gguf").touch()
    (tmp_path / "llama-server").write_text(SERVER)
    (tmp_path / "llama-server").chmod(0o755)
    parts = ("speeds 3B-Q4_K_M", "commands 3B-Q4_K_M", "speeds MoE-Q4_K_M")
    (tmp_path / "results.md").write_text("".join(f"<!-- {part} -->\n<!-- end -->\n" for part in parts))
    port = two_free_ports() - 100
    command = ["3B-Q4_K_M", "MoE-Q4_K_M", "--ik", tmp_path, "--gguf", tmp_path, "--port", port, "--scale", 0.01]
    command += ["--max-tokens", 4, "--n-max", 4, "--p-min", 0.5]
    page = make_bench(*command)
    assert "*Suite `3B-Q4_K_M`: SmolLM3-3B," in page
    assert "*Suite `MoE-Q4_K_M`" not in page  # Its file is missing.

    folder = tmp_path / "out/3B-Q4_K_M"
    [cases] = folder.glob("sweep-ik_llama.cpp/*/cases.jsonl")
    expected = {
        "lookup, n-max 4": "--spec-type ngram-simple:n_max=4,ngram_size_n=3,ngram_size_m=4 --host",
        "n-max 4, p-min 0.5": "-md 135M-Q8_0.gguf --spec-type draft:n_max=4,p_min=0.5 --host",
    }
    for fastest, flags in expected.items():
        attempts = {name: Attempt([[reply(20 if name == fastest else 10, 100, "a")]]) for name in expected}
        cases.write_text(to_json(Case(concurrency=1, repeat=0, prompts=[0], attempts=attempts)) + "\n")
        (folder / "suite.json").unlink()
        assert f"--run-time-repack {flags}" in make_bench(*command)

    (tmp_path / "135M-Q8_0.gguf").unlink()
    assert "speculative with the draft model is left out: there was no `135M-Q8_0" in make_bench(*command, "--fresh")


def test_only_peers_that_can_use_the_draft_model_try_it(results):
    def tried(engine, size):
        options = Namespace(n_max=[2, 5], p_min=[0.0, 0.8])
        return list(map(str, results("tuning").settings_to_try(engine, size, options)))

    lookups = ["lookup, n-max 3", "lookup, n-max 5"]
    assert tried("llama.cpp", "3B") == tried("OpenVINO", "MoE") == lookups
    assert tried("OpenVINO", "1.7B") == [*lookups, "n-max 2, p-min 0", "n-max 5, p-min 0"]
    assert len(tried("llama.cpp", "1.7B")) == len(tried("ik_llama.cpp", "3B")) == 6


def test_long_prompts_are_strung_together_without_repeats(results, tmp_path):
    samples, folder = results("samples"), save_tiny_model(tmp_path)
    lengths = {"brief": 1, "long": 30, "longer": 40}
    prompts = [
        Prompt((f"<{name}{n}>".ljust(size, "."),), category=name) for name, size in lengths.items() for n in range(9)
    ]
    made = samples.joined(prompts, 3, 100, Tokenizer(folder, "tiny"))
    assert [prompt.category for prompt in made] == ["longer", "long", "longer"]
    assert [prompt.turns[0].index("\n\nAnswer") for prompt in made] == [100] * 3
    marks = re.findall(r"<\w+>", json.dumps([prompt.turns for prompt in made]))
    assert len(marks) == len(set(marks)) == 9
    with pytest.raises(samples.TooLittleTextError):
        samples.joined(prompts, 2, 300, Tokenizer(folder, "tiny"))
