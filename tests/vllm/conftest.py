"""Tests against a real vLLM, run by `make test-vllm`. An engine takes long to start, so each module shares one."""

import logging
import os

import pytest
from tiny import save_tiny_model

# vLLM would report usage, and would listen on the machine's outward address.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}


def pytest_configure():
    """Triton's interpreter turns a scalar condition into integers when it broadcasts it, then refuses it as a mask."""
    if os.environ.get("TRITON_INTERPRET"):
        from triton.runtime.interpreter import InterpreterBuilder

        splat = InterpreterBuilder.create_splat

        def splat_keeping_bools(self, kind, scalar):
            result = splat(self, kind, scalar)
            if scalar.data.dtype == bool:
                result.data = result.data.astype(bool)
            return result

        InterpreterBuilder.create_splat = splat_keeping_bools


@pytest.fixture(scope="session")
def plain():
    """vLLM's own replies to the backlog, without speculation."""
    from vllm_engines import engine, run_backlog

    with engine() as llm:
        return run_backlog(llm)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("tiny"), hidden_size=128))


@pytest.fixture(scope="session")
def tiny_plain(tiny):
    from vllm_engines import engine, run_backlog

    with engine(tiny) as llm:
        return run_backlog(llm, 5)


@pytest.fixture
def log(caplog):
    """vLLM's logger keeps its records from the root, where pytest listens."""
    logger = logging.getLogger("vllm.foredraft")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
