"""Two replicas on a Ray that the command starts for itself."""

import contextlib
import ipaddress
import signal
import socket

import psutil
import pytest
from serving import ENDLESS, PATIENCE, command, wait_for

from foredraft import LLM, SamplingParams
from foredraft.server import cluster


def titled(process, text):
    with contextlib.suppress(psutil.Error):
        return text in " ".join(process.cmdline())


def replicas_seen(served, tries=40):
    return {served.http.get("/health").json()["replica"] for _ in range(tries)}


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def free_port():
    """Below those that the system hands out, of which Ray takes many."""
    for port in range(23_000, 24_000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


@pytest.mark.parametrize(
    ("given", "available", "reserved"),
    [
        ({}, 8, 1),
        ({}, 0, 0),
        ({"quantize": "int8"}, 8, 0),
        ({"device": "cpu"}, 8, 0),
        ({"draft_device": "cuda:1"}, 8, 2),
    ],
)
def test_a_replica_reserves_the_gpus_that_it_would_use(given, available, reserved):
    assert cluster._gpus({"device": "auto", "draft_device": None, "quantize": None} | given, available) == reserved


def test_one_replica_serves_on_when_the_other_is_killed(long_model):
    with LLM(long_model, method="plain", max_context=64) as llm:
        [expected] = llm.generate("Once", SamplingParams(seed=1, max_tokens=16))
    with command(
        long_model, "--replicas", 2, "--port", free_port(), "--method", "lookup", "--cache-tokens", 1 << 17
    ) as served:
        family = psutil.Process(served.process.pid).children(recursive=True)
        ends = [end for each in family for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
        assert [end for end in ends if not is_loopback(end.ip)] == []
        assert not any(titled(each, "dashboard/dashboard.py") for each in family)
        assert len(before := replicas_seen(served)) == 2
        assert "".join(chunk.choices[0].text for chunk in served.complete(seed=1, stream=True)) == expected.text
        assert served.http.post("/v1/completions", json={"prompt": ""}).json()["error"]["type"]
        assert "<title>foredraft" in served.http.get("/").text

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
