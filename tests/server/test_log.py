"""The line that each request leaves on standard error."""

import re
import subprocess

import pytest
from serving import ENDLESS, HELLO, NAME, command

SECRET = "swordfish"


def test_each_request_has_a_line_without_its_text(long_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ raise_exception(messages[0].content) if fail else messages[0].content }}")
    said = [{"role": "user", "content": SECRET * 9}]
    refused = [
        {"model": SECRET, "messages": said},
        {"messages": [{"role": SECRET, "content": "a"}]},
        {"messages": said, "chat_template_kwargs": {"fail": True}},
        {"messages": said, "guided_regex": f"({SECRET}"},
        {"messages": said, "guided_grammar": f"start: {SECRET}"},
        {"messages": said, "guided_json": {"$ref": SECRET, "type": SECRET}, "logit_bias": {SECRET: 1}},
    ]
    with command(long_model, "--chat-template", template, "--method", "lookup", "--draft-tokens", 3) as server:
        server.process.stderr.readline()
        for _ in range(2):
            server.chat(said, max_tokens=30, logit_bias={"122": 100})
        assert {server.http.post("/v1/chat/completions", json=body).status_code for body in refused} == {400, 404}
        server.http.get("/health")
        with server.send(ENDLESS | {"stream": True}) as connection:
            connection.recv(1)
        lines = [server.process.stderr.readline() for _ in range(3 + len(refused))]
    figures = r"prompt 81 tokens \(80 reused\) at \d+/s \| first token in [\d.]+ s \| reply 30 tokens at [\d.]+/s"
    assert re.fullmatch(rf"[-\d :]+ POST /v1/chat/completions \| {NAME} \| {figures} \| \d+ of \d+ draft.*\n", lines[1])
    assert lines[2].endswith("refused with 404: There is no model (model_not_found)\n")
    assert lines[4].endswith("refused with 400: the chat template failed\n")
    assert lines[-1].endswith("the client left, or stopped reading\n")
    assert SECRET not in "".join(lines)


@pytest.mark.slow
def test_a_log_that_nobody_reads_does_not_hold_the_server_up(target):
    with command(target, "--method", "plain", pipesize=4096, stdout=subprocess.DEVNULL) as server:
        assert {server.http.post("/nowhere").status_code for _ in range(1200)} == {404}
        assert server.chat(HELLO, max_tokens=1).usage.completion_tokens == 1
