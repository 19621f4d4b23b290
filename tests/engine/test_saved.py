"""Preambles on disk. Each `Runtime` stands for one start of a command."""

import os
import random
import shutil

import pytest
from blocks import save_block_drafter
from eagles import save_shallow_eagle
from engines import greedy, outcome
from own_drafters import add_mtp_head
from tiny import save_tiny_model

from foredraft import LLM
from foredraft.ops import _native
from foredraft.ops.rows import PAGE_SIZE
from foredraft.runtime.config import RuntimeConfig, Surroundings
from foredraft.runtime.core import Runtime

PARAMS = greedy(20, logprobs=2, logit_bias=dict.fromkeys(b"ab", 5))


def text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefg ", k=length))


SYSTEM, PREAMBLE = text(1500), 1504  # With the template's markers, in whole pages.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/prefixes"


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "model", max_position_embeddings=4096)


def start(model, system=SYSTEM, question="Why?", *, limit=10**9, scope=b"", variables=None, **settings):
    config = RuntimeConfig(model=model, threads=1, **{"method": "plain"} | settings)
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    with Runtime(config, Surroundings(prefix_bytes=limit)) as runtime:
        prompt = runtime.encode(messages, chat_template_kwargs=variables)
        [request] = runtime.make_requests(prompt, PARAMS, continues=False, scope=scope)
        runtime.driver.submit([request])
        result, scheduler = runtime._result(request), runtime.engine.scheduler
        assert not runtime.engine.drafting.failures.count
        scheduler.pool.audit([])
        if scheduler.saved:
            scheduler.saved._files._writer.shutdown()
    return result


def reused(*arguments, **settings):
    return start(*arguments, **settings).stats.cached_tokens


@pytest.mark.parametrize("kv_cache_dtype", ["fp16", "int8"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma4_text", "lfm2", "gpt_oss"])
def test_a_warm_start_gives_the_text_of_a_cold_one(tmp_path, family, kv_cache_dtype):
    model = save_tiny_model(tmp_path / "model", family, max_position_embeddings=4096)
    start(model, question="Another question", kv_cache_dtype=kv_cache_dtype)
    for system, expected in ((SYSTEM, PREAMBLE), (SYSTEM[:1100] + text(400, 1), 1024), (SYSTEM + text(300), 1504)):
        warm, cold = (start(model, system, kv_cache_dtype=kv_cache_dtype, limit=limit) for limit in (10**9, 0))
        assert (warm.stats.cached_tokens, cold.stats.cached_tokens) == (expected, 0)
        assert outcome(warm) == outcome(cold)


@pytest.mark.parametrize("kind", ["dflash", "eagle3", "mtp"])
def test_a_drafter_that_reads_hidden_states_drafts_as_after_a_cold_start(tmp_path, kind):
    model = save_tiny_model(tmp_path / "model", "qwen3_5_text", max_position_embeddings=4096)
    make = {
        "dflash": lambda: save_block_drafter(tmp_path / "d", num_target_layers=3),
        "eagle3": lambda: save_shallow_eagle(tmp_path / "d", 3),
    }
    settings = {"method": "auto", "draft": make.get(kind, lambda: add_mtp_head(model))(), "draft_tokens": 3}
    start(model)

    def drafters_pages():
        with Runtime(RuntimeConfig(model=model, **settings), Surroundings(prefix_bytes=10**9)) as runtime:
            [result] = runtime.chat([{"role": "system", "content": SYSTEM}, {"role": "user", "content": "?"}], PARAMS)
            saved = runtime.engine.scheduler.saved
            saved._files._writer.shutdown()
            return result.stats.cached_tokens, saved._pages[-1][: PREAMBLE // PAGE_SIZE].tobytes()

    cold, warm = drafters_pages(), drafters_pages()
    assert (cold[0], warm[0]) == (0, PREAMBLE)
    assert any(cold[1])
    assert cold[1] == warm[1]


def test_a_conversation_is_never_kept(model, folder):
    start(model, system="", question=text(2000))
    assert not folder.exists()
    assert [reused(model, question=text(1000, 1)) for _ in range(2)] == [0, PREAMBLE]
    page_bytes = LLM(model, method="plain")._runtime.page_bytes
    assert sum(path.stat().st_size - 4 for path in folder.glob("*/*.kv")) == PREAMBLE // PAGE_SIZE * page_bytes


def test_tools_are_kept_and_documents_are_not(model):
    (model / "chat_template.jinja").write_text("{{ tools | tojson }}{{ documents }}{{ messages[-1].content }}")
    tools = [{"type": "function", "function": {"name": "a", "description": text(950)}}]
    variables = {"tools": tools, "documents": [{"text": text(900, 1)}]}
    assert [reused(model, "", variables=variables) for _ in range(2)] == [0, 1008]


def test_the_library_and_a_request_that_opts_out_leave_nothing(model, folder):
    LLM(model).chat([{"role": "system", "content": SYSTEM}, {"role": "user", "content": "?"}], PARAMS)
    start(model, scope=None)
    assert not folder.exists()


def test_only_the_same_caller_and_the_same_arithmetic_reuse_it(model, monkeypatch):
    start(model)
    assert reused(model, method="lookup") == PREAMBLE
    for other in ({"scope": b"other"}, {"scope": None}, {"quantize": "int8"}, {"kv_cache_dtype": "int8"}):
        assert reused(model, **other) == 0
    with monkeypatch.context() as patch:
        patch.setenv("FOREDRAFT_ISA", _native.instruction_sets()[-1])
        assert reused(model) == (0 if _native.instruction_sets()[1:] else PREAMBLE)
    save_tiny_model(model, seed=1, max_position_embeddings=4096)
    assert reused(model) == 0


HARMS = {
    "flipped": lambda path, other: path.write_bytes(path.read_bytes()[:-9] + b"\x55" * 9),
    "cut": lambda path, other: os.truncate(path, 1000),
    "empty": lambda path, other: os.truncate(path, 0),
    "another's content": lambda path, other: shutil.copyfile(other, path),
    "writable by all": lambda path, other: path.chmod(0o666),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_damaged_or_foreign_file_is_replaced(tmp_path, folder, family, harm):
    model = save_tiny_model(tmp_path / "model", family, max_position_embeddings=4096)
    cold = start(model)
    files = sorted(folder.glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)
    HARMS[harm](files[-1], files[-3])
    harmed, healed = start(model), start(model)
    assert (harmed.stats.cached_tokens, healed.stats.cached_tokens) == (1280, PREAMBLE)
    assert outcome(harmed) == outcome(healed) == outcome(cold)


def test_the_files_are_private_and_bounded_and_the_oldest_go_first(model, folder):
    start(model)
    limit = int(2.5 * sum(path.stat().st_size for path in folder.glob("*/*.kv")))
    (abandoned := next(folder.glob("*/")) / "left.partial").touch()
    for system in (text(1500, 1), SYSTEM, text(1500, 2)):
        start(model, system, limit=limit)
    assert sum(path.stat().st_size for path in folder.glob("*/*.kv")) <= limit
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.glob("*"), *folder.glob("*/*.kv"))} == {0}
    assert not abandoned.exists()
    assert reused(model) == PREAMBLE
    assert 256 <= reused(model, text(1500, 1)) < 1024


def test_a_folder_that_cannot_be_written_costs_one_notice(model, folder, caplog):
    folder.parent.mkdir()
    folder.touch()
    assert reused(model) == 0
    assert ["Cannot keep system prompts" in each for each in caplog.messages] == [True]
