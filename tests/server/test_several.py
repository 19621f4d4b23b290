"""A server of several models, as the real command with real workers."""

import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import anthropic
import httpx
import ollama
import openai
import psutil
import pytest
from blocks import save_block_drafter
from gguf_files import save_tiny_gguf
from ollama_store import add_model
from serving import ENDLESS, HELLO, command, wait_for
from tiny import save_tiny_model

from foredraft import LLM, SamplingParams
from foredraft.runtime import footprint
from foredraft.runtime.config import RuntimeConfig, Surroundings
from foredraft.runtime.core import Runtime
from foredraft.runtime.plan import CrowdedError

NAMES = ["owner/one", "owner/two", "owner/three"]
LETTERS = dict.fromkeys(b"abcdefgh", 30)
SETTINGS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "logit_bias": LETTERS}


def add_to_hub(cache, name, save):
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    (folder := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    return save(folder)


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    """The folders of three models in a hub's cache, and the environment of a machine with a few more."""
    root, folders = tmp_path_factory.mktemp("disk"), {}
    for name, family in zip(NAMES, ("llama", "qwen3_5_text", "gemma3_text"), strict=True):
        save = lambda folder, family=family: save_tiny_model(folder, family, max_position_embeddings=1 << 16)  # noqa: E731
        folders[name] = add_to_hub(root / "hub", name, save)
    add_to_hub(root / "hub", "owner/drafter", save_block_drafter)
    add_model(root / "ollama", "library/tiny/1b", save_tiny_gguf(root / "gguf"))
    (root / "config.toml").write_text('[models.brief]\nmodel = "one"\nmax_tokens = 3\nsystem = "Be brief."\n')
    paths = {"HF_HUB_CACHE": "hub", "OLLAMA_MODELS": "ollama", "FOREDRAFT_CONFIG": "config.toml"}
    return folders, {name: str(root / path) for name, path in paths.items()}


@pytest.fixture
def several(disk, tmp_path_factory, hub):
    """Afterwards no process and no socket may be left, and the hub must not have been asked for anything."""
    scratch = tmp_path_factory.mktemp("s")
    own = {"HF_ENDPOINT": hub.url, "TMPDIR": str(scratch), "FOREDRAFT_CACHE": str(scratch / "cache")}

    @contextmanager
    def start(*options):
        with command(None, "--threads", 1, *options, env=os.environ | disk[1] | own) as server:
            server.ollama, server.scratch = ollama.Client(server.url, trust_env=False), scratch
            yield server
            workers = psutil.Process(server.process.pid).children()
        assert server.process.returncode == 0
        assert not any(map(psutil.Process.is_running, workers))
        assert not [*scratch.glob("foredraft-*"), *hub.requests]

    return start


def loaded(server):
    return sorted(each.model for each in server.ollama.ps().models)


def ask(server, model, **fields):
    return server.ollama.chat(model, HELLO, **{"options": {"num_predict": 2}} | fields)


def test_every_model_on_disk_is_listed_and_loaded_by_any_of_its_names(several, disk):
    with several() as server:
        names = ["brief", *sorted(NAMES), "tiny:1b"]
        assert [each.id for each in server.client.models.list()] == names
        assert [each.model for each in server.ollama.list().models] == names
        assert (server.ollama.show("tiny:1b").details.format, loaded(server)) == ("gguf", [])

        plain, *_ = (ask(server, name) for name in ("owner/one", "ONE", "one:latest", "tiny:1b"))
        brief = ask(server, "brief", options={"ignore_eos": True})
        assert brief.eval_count == 3
        assert brief.prompt_eval_count > plain.prompt_eval_count + len("Be brief.")
        assert loaded(server) == ["brief", "owner/one", "tiny:1b"]
        assert server.metric("generated_tokens_total", model_name="brief") == 3

        for name in ("owner/model", "owner/onee", str(disk[0]["owner/two"]), "../one", "--help"):
            with pytest.raises(openai.NotFoundError, match="There is no model"):
                server.client.chat.completions.create(model=name, messages=HELLO)
        with pytest.raises(ollama.ResponseError, match=r"cannot be loaded.*is a trained drafter"):
            ask(server, "drafter")


@pytest.mark.slow
def test_only_the_named_models_are_served_and_only_with_the_key(several, disk):
    with several("owner/one", "-m", path := str(disk[0]["owner/two"]), "--api-key", "secret") as server:
        assert server.http.post("/api/chat", json={"model": "one"}).status_code == 401
        server.http.headers["X-Api-Key"] = "secret"
        assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == ["owner/one", path]
        statuses = [server.http.post("/api/chat", json={"model": name}).status_code for name in (path, "three", "", 7)]
        assert statuses == [200, 404, 400, 400]


@pytest.mark.slow
def test_a_preamble_outlives_its_model_for_its_own_caller_only(several):
    def reused(**headers):
        body = {"model": "one", "messages": [{"role": "system", "content": "a" * 1000}, *HELLO], "max_tokens": 1}
        usage = server.http.post("/v1/chat/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with several() as server:
        assert reused() == 0
    with several() as server:
        others = [{"X-Api-Key": "other"}, {"Authorization": "Bearer a"}, {"X-Forwarded-For": "127.0.0.2"}]
        assert [reused(**headers) for headers in (*others, {})] == [0, 0, 0, 1008]


@pytest.mark.slow
def test_the_least_recently_used_makes_room_unless_it_has_an_open_request(several):
    with several("--max-models", 2) as server:
        for name in ("one", "two", "one", "three"):
            ask(server, name)
        assert loaded(server) == ["owner/one", "owner/three"]
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": "one", "stream": True}) as stream:
            next(lines := stream.iter_lines())
            ask(server, "three")
            ask(server, "two")
            assert loaded(server) == ["owner/one", "owner/two"]
            assert server.metric("samples_running", model_name="owner/one") == 1
            assert not any("error" in next(lines) for _ in range(100))
        wait_for(lambda: not server.metric("samples_running", model_name="owner/one"))


@pytest.mark.slow
def test_a_load_waits_while_every_model_is_busy(several):
    with several("--max-models", 1) as server, ThreadPoolExecutor(1) as thread:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": "one", "stream": True}) as stream:
            next(lines := stream.iter_lines())
            waiting = thread.submit(ask, server, "two")
            with pytest.raises(TimeoutError):
                waiting.result(2)
            assert not any("error" in next(lines) for _ in range(100))
        assert waiting.result().done


@pytest.mark.slow
def test_an_idle_model_gives_its_memory_back(several):
    with several("--keep-alive", "1s") as server:
        front = psutil.Process(server.process.pid)
        ask(server, "one")
        ask(server, "two", keep_alive=-1)
        wait_for(lambda: loaded(server) == ["owner/two"])
        assert server.ollama.generate("two", keep_alive=0).done_reason == "unload"
        wait_for(lambda: not [*server.scratch.glob("foredraft-*")] and len(front.children()) == 1)
        assert not loaded(server)
        assert not any("foredraft/ops" in each.path for each in front.memory_maps())


@pytest.mark.slow
def test_workers_end_with_a_server_that_is_killed(disk, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("s")
    with command(None, env=os.environ | disk[1] | {"TMPDIR": str(scratch)}) as server:
        assert server.http.post("/api/chat", json={"model": "one"}).json()["done_reason"] == "load"
        workers = psutil.Process(server.process.pid).children()
        server.process.kill()
        wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))
    assert not [*scratch.iterdir()]


def test_a_model_does_not_settle_for_less_beside_others(disk, monkeypatch):
    monkeypatch.setattr(footprint, "available_bytes", lambda: 2 << 30)
    config = RuntimeConfig(model=disk[0]["owner/one"], method="plain")
    with Runtime(config, Surroundings(promised_bytes=1 << 30)) as runtime:
        assert runtime.planned_bytes["cpu"] < 1 << 30
    for left in (0, footprint.WORKING_BYTES + (8 << 20)):  # The second would do for a short context.
        with pytest.raises(CrowdedError):
            Runtime(config, Surroundings(promised_bytes=(2 << 30) - left))


def through(protocol, server, model, system, question, seed):
    extra, user = SETTINGS | {"seed": seed}, [{"role": "user", "content": question}]
    messages = [{"role": "system", "content": system}, *user]
    if protocol == 0:
        parts = server.ollama.chat(model, messages, options=extra | {"num_predict": 40}, stream=True)
        return "".join(part.message.content for part in parts)
    if protocol == 1:
        reply = server.client.chat.completions.create(model=model, messages=messages, max_tokens=40, extra_body=extra)
        return reply.choices[0].message.content
    if protocol == 2:
        return server.client.responses.create(
            model=model, input=messages, max_output_tokens=40, extra_body=extra
        ).output_text
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        return (
            client.messages.create(model=model, system=system, messages=user, max_tokens=40, extra_body=extra)
            .content[0]
            .text
        )


@pytest.mark.slow
def test_the_soak(several, disk):
    """Three models have room for two, and workers are killed while they write preambles. SOAK_REQUESTS lengthens it."""
    chance, count = random.Random(0), int(os.environ.get("SOAK_REQUESTS", 32))
    systems = ["".join(chance.choices("abcdefg ", k=1500)) for _ in range(count // 6)]
    jobs = [(n % 4, chance.choice(NAMES), chance.choice(systems), f"private {n}", n) for n in range(count)]
    alone = {name: LLM(folder, method="plain", threads=1) for name, folder in disk[0].items()}
    kills, has_ended = [], threading.Event()

    def expected(protocol, model, system, question, seed):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return alone[model].chat(messages, SamplingParams(max_tokens=40, seed=seed, **SETTINGS))[0].text

    def answer(job):
        """A request may fail only because of a kill, and then says so."""
        for attempt in range(count):
            try:
                return through(job[0], server, *job[1:])
            except (
                ollama.ResponseError,
                httpx.RemoteProtocolError,
                openai.InternalServerError,
                anthropic.InternalServerError,
            ):
                assert len(kills) > attempt

    def kill_writers():
        while not has_ended.wait(0.001) and len(kills) < count // 10:
            for worker in psutil.Process(server.process.pid).children():
                with suppress(psutil.Error):
                    if worker not in kills and any(each.path.endswith("/lock") for each in worker.open_files()):
                        kills.append(worker)
                        worker.kill()

    with several("--max-models", 2) as server, ThreadPoolExecutor(6) as threads:
        log = []
        threading.Thread(target=log.extend, args=[server.process.stderr], daemon=True).start()
        killing = threads.submit(kill_writers)
        try:
            texts = list(threads.map(answer, jobs))
        finally:
            has_ended.set()
        killing.result()
        assert len(loaded(server)) <= 2
    assert texts == [expected(*job) for job in jobs]
    assert not any(words in line for line in log for words in ("private", "Traceback"))
    assert {path.stat().st_mode & 0o077 for path in server.scratch.glob("cache/prefixes/*/*.kv")} == {0}
    print(json.dumps({"requests": count, "kills": len(kills), "loads": sum(" Loaded " in line for line in log)}))
