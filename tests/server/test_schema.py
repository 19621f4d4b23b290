"""Requests that schemathesis makes up from the server's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest
from serving import serving

from foredraft import LLM


@pytest.mark.slow
def test_no_request_gets_a_server_error(target, tmp_path):
    with serving(LLM(target, method="chain", draft=target, max_context=64, threads=1), names=["tiny", "*"]) as served:
        options = ["--checks", "not_a_server_error", "--phases", "examples,coverage,fuzzing", "-n", "25", "--seed", "0"]
        line = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json", *options]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        assert served.metric("requests_total", outcome="completed") > 20
