"""Two replicas on a Ray that the command starts for itself, and one on a Ray that is running."""

import contextlib
import ipaddress
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import psutil
import pytest
from serving import ENDLESS, PATIENCE, command, wait_for

from foredraft import LLM, D2SDSettings, ForedraftError, SamplingParams
from foredraft.runtime import footprint
from foredraft.runtime.config import RuntimeConfig, Surroundings
from foredraft.server import cluster
from foredraft.server.settings import ServerSettings

# `ray start`, less the dashboard's process, which asks the clouds' metadata services even when it is turned off.
RAY = """
from unittest import mock
from ray.scripts.scripts import main
with mock.patch("ray._private.node.Node.start_api_server"):
    main()
"""


def titled(process, text):
    with contextlib.suppress(psutil.Error):
        return text in " ".join(process.cmdline())


def replicas_seen(served, tries=40):
    return {served.http.get("/health").json()["replica"] for _ in range(tries)}


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def beyond_loopback(processes):
    ends = [end for each in processes for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
    return [end for end in ends if not is_loopback(end.ip)]


def free_port(first=23_000):
    """Below those that the system hands out, of which Ray takes many."""
    for port in range(first, first + 1000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


@pytest.mark.parametrize(
    ("given", "available", "reserved"),
    [
        ({}, 8, 1),
        ({}, 0, 0),
        ({"quantize": "int8"}, 8, 1),
        ({"device": "cpu"}, 8, 0),
        ({"draft_device": "cuda:1"}, 8, 2),
    ],
)
def test_a_replica_reserves_the_gpus_that_it_would_use(given, available, reserved):
    assert cluster._gpus(RuntimeConfig(model="m", **given), available) == reserved


def test_replicas_are_given_paths_that_hold_in_any_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").touch()
    (tmp_path / "second").mkdir()
    given = {"model": "model.gguf", "draft": "owner/name", "method": D2SDSettings(second="second"), "threads": 3}
    absolute = {"model": str(tmp_path / "model.gguf"), "method": D2SDSettings(second=str(tmp_path / "second"))}
    assert cluster._for_replicas(RuntimeConfig(**given), 1) == RuntimeConfig(**given | absolute)


def test_a_replica_keeps_the_notices_of_its_start(target, monkeypatch):
    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="one"))
    serve, util = SimpleNamespace(get_replica_context=lambda: context), SimpleNamespace(get_node_ip_address=str)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(serve=serve, util=util))
    monkeypatch.setattr(footprint, "available_bytes", lambda: footprint.WORKING_BYTES + 700_000)
    replica = cluster.Replica(
        RuntimeConfig(model=target, method="plain"), Surroundings(), ServerSettings(names=["model"])
    )
    [notice] = replica.notices()
    assert notice.startswith("Free memory limits the context")


def test_the_guards_of_loopback_fail_loudly_when_they_do_not_apply(monkeypatch):
    def listening(host):
        link = SimpleNamespace(laddr=SimpleNamespace(ip=host, port=7), status=psutil.CONN_LISTEN)
        return [SimpleNamespace(net_connections=lambda kind: [link])]

    cluster._check_loopback(listening("::ffff:127.0.0.1"))
    cluster._check_loopback(listening("::"), http_port=7)
    with pytest.raises(ForedraftError, match="listens at :: port 7"):
        cluster._check_loopback(listening("::"))
    monkeypatch.setitem(sys.modules, "ray.serve._private", SimpleNamespace(replica=SimpleNamespace()))
    with pytest.raises(ForedraftError, match="has no add_port_to_grpc_server"):
        cluster._keep_replica_on_loopback()


@pytest.mark.slow
def test_one_replica_serves_on_when_the_other_is_killed(long_model):
    with LLM(long_model, method="plain", max_context=64) as llm:
        everyday = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
        [expected] = llm.generate("Once", SamplingParams(seed=1, max_tokens=16, **everyday))
    with command(
        long_model, "--replicas", 2, "--port", free_port(), "--method", "lookup", "--cache-tokens", 1 << 17
    ) as served:
        family = psutil.Process(served.process.pid).children(recursive=True)
        assert beyond_loopback(family) == []
        assert not any(titled(each, "dashboard/dashboard.py") for each in family)
        assert len(before := replicas_seen(served)) == 2
        assert "".join(chunk.choices[0].text for chunk in served.complete(seed=1, stream=True)) == expected.text
        assert served.http.post("/v1/completions", json={"prompt": ""}).json()["error"]["type"]
        assert "<title>foredraft" in served.http.get("/").text

        def cached(user):
            return served.complete("x" * 40, max_tokens=1, user=user).usage.prompt_tokens_details.cached_tokens

        assert max(cached("same") for _ in range(3)) == 32
        assert max(map(cached, "abc")) == 0

        with served.complete(stream=True, extra=ENDLESS) as stream:
            next(stream)
        wait_for(lambda: not any(served.metric("cache_pages_used") for _ in range(20)))

        victim, _ = (each for each in family if titled(each, "ServeReplica"))
        victim.kill()
        wait_for(lambda: not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE)
        assert [served.complete(seed=1).choices[0].text for _ in range(10)] == [expected.text] * 10
        assert len(replicas_seen(served) & before) == 1

        with served.complete(stream=True, extra=ENDLESS | {"max_tokens": 3000, "speculate": False}) as stream:
            first = next(stream)
            served.process.send_signal(signal.SIGTERM)
            assert "".join(chunk.choices[0].text for chunk in (first, *stream)) == "z" * 3000
        assert served.process.wait(PATIENCE) == 0
    assert not psutil.wait_procs(family, timeout=PATIENCE)[1]


@pytest.fixture
def head(monkeypatch):
    """A running Ray: its address, and its process."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    port = free_port(24_000)
    options = f"--head --block --node-ip-address 127.0.0.1 --port {port} --num-cpus 1 --num-gpus 0"
    options += f" --include-dashboard=false --disable-usage-stats --object-store-memory {200 << 20}"
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # pytest's paths are too long for sockets
    line = [sys.executable, "-u", "-c", RAY, "start", *options.split(), "--temp-dir", folder.name]
    with folder, psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert any("runtime started" in said for said in process.stdout)
            yield f"127.0.0.1:{port}", process
        finally:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for each in psutil.wait_procs(family, timeout=20)[1]:
                each.kill()


@pytest.mark.slow
def test_a_running_cluster_is_left_as_it_was_found(target, head):
    (address, ray), port = head, free_port()

    def refusal(*options, **environment):
        line = [sys.executable, "-m", "foredraft", "serve", "-m", target, "--ray-address", address, *options]
        ended = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True, timeout=PATIENCE)
        assert ended.returncode == 1
        return ended.stderr

    assert "set RAY_AUTH_TOKEN" in refusal(RAY_AUTH_TOKEN="0" * 64)
    with command(target, "--ray-address", address, "--port", port, "--method", "plain") as served:
        assert beyond_loopback(ray.children(recursive=True)) == []
        assert f"use --host 127.0.0.1 --port {port}" in refusal("--port", str(free_port()))
        assert "already serves" in refusal("--port", str(port))
        assert served.complete(seed=1).choices[0].finish_reason
    assert (served.process.returncode, ray.poll()) == (0, None)
    wait_for(lambda: not any(titled(each, "ray::Serve") for each in ray.children(recursive=True)))
