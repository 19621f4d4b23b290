"""Describes the installed foredraft's public interface as a set of one-line facts.

A release records its facts, and every later commit must still have all of them. Additions are therefore allowed. A
new required argument is not, because one fact lists everything that a callable or a command requires.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import pkgutil
import re
import runpy
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import serving
import typer
from prometheus_client.parser import text_string_to_metric_families

import foredraft
from foredraft import cli
from foredraft.methods import METHODS
from foredraft.vllm_plugin.settings import read_settings

MODULE_COMMANDS = ["foredraft", "foredraft.train.ablation", "foredraft.vllm_plugin.bench"]
PLUGIN_CLASSES = ["MineDraftScheduler", "MineDraftWorker", "NullProposer"]
PLUGIN_CLASSES += [drafter + role for drafter in ("Lookup", "SmallModel") for role in ("Proposer", "Worker")]
MODEL_DRAFTER_HOOKS = ["open_seats", "order", "fill", "absorb", "extend_pass", "review"]
# What docs/extending.md has people import, subclass or call.
DRAFTER_NAMES = {
    "foredraft.drafters.acceptance": ["AcceptanceRate", "RateCorrection"],
    "foredraft.drafters.base": ["Budget", "Context", "Drafter.propose", "Drafter.observe", "Drafter.learn"],
    "foredraft.drafters.block.drafter": ["BlockDrafter"],
    "foredraft.drafters.block.runner": ["BlockRunner.fill", "BlockRunner.score"],
    "foredraft.drafters.draft": ["Draft.add"],
    "foredraft.drafters.grow.drafter": [f"ModelDrafter.{hook}" for hook in MODEL_DRAFTER_HOOKS],
    "foredraft.drafters.grow.growth": ["Growth.grow"],
    "foredraft.drafters.small.drafter": ["TreeDrafter"],
    "foredraft.drafters.small.runner": ["DraftModelRunner.forward", "DraftModelRunner.read", "DraftState"],
    "foredraft.drafters.state.drafter": ["StateDrafter"],
    "foredraft.drafters.state.model": ["StateModel.absorb", "StateModel.own_rows", "StateModel.predict"],
    "foredraft.sampling.sampler": ["Sampler.guess"],
}
CACHED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # The weights of a tiny model are not worth caching.
TOOL = {"type": "function", "function": {"name": "now"}}
REQUESTS = {
    "/v1/completions": [{"prompt": "a", "logprobs": 1, "return_token_ids": True}, {"prompt": "a", "top_p": 7}],
    "/v1/chat/completions": [
        {"messages": serving.HELLO, "logprobs": True, "top_logprobs": 1, "return_token_ids": True},
        {"messages": serving.HELLO, "smc": True, "temperature": 1},
        {"messages": serving.HELLO, "tools": [TOOL], "tool_choice": TOOL, "max_tokens": 99},
    ],
}


def run_command(*arguments):
    """Runs a `foredraft` command line in this process, and returns its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.run(list(map(str, arguments))) == 0
    return output.getvalue()


def json_fields(value, path=""):
    """Yields the path and type of every value in a JSON document. Keys that are tokens are written as `*`."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from json_fields(each, f"{path}.{'*' if path.endswith(('.top', '.top_logprobs[]')) else key}")
    elif isinstance(value, list):
        yield f"{path}: list"
        for each in value:
            yield from json_fields(each, f"{path}[]")
    elif value is not None:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"


def python_api(model):
    yield from (f"method {name}" for name in METHODS)
    for name in foredraft.__all__:
        exported = getattr(foredraft, name)
        if issubclass(exported, Exception):
            yield from (f"{name} is caught as {base.__name__}" for base in exported.__mro__[:-1])
        else:
            yield from _signature(name, exported)
        if dataclasses.is_dataclass(exported):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(exported))
        for member, value in inspect.getmembers(exported):
            if not member.startswith("_") or member in ("__enter__", "__exit__"):
                yield f"{name}.{member}"
            if inspect.isfunction(value) and not member.startswith("_"):
                yield from _signature(f"{name}.{member}", value)


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name}() requires {sorted(each.name for each in named if each.default is each.empty)}"
    for position, each in enumerate(named):
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}({each.name}) at position {position}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{name}({each.name}={'' if each.default is each.empty else repr(each.default)})"


def drafter_api(model):
    return filter(exists, (f"{module}.{name}" for module, names in DRAFTER_NAMES.items() for name in names))


def exists(dotted_name):
    try:
        pkgutil.resolve_name(dotted_name)
    except (ImportError, AttributeError):
        return False
    return True


def commands(model):
    root = typer.main.get_command(cli.app)
    for name, command in {"foredraft": root, **root.commands}.items():
        yield f"{name} requires {sorted(each.opts[0] for each in command.params if each.required)}"
        for each in command.params:
            for flag in (*each.opts, *each.secondary_opts):
                kind = "switch" if getattr(each, "is_flag", False) else "repeatable" if each.multiple else "value"
                yield f"{name} {flag}: {kind}, default {each.default!r}"
    smc = ["--method", "smc", "--draft", model, "--temperature", 1]
    for options in (["--logprobs", 1], smc):
        line = run_command("generate", "-m", model, "--json", "--max-tokens", 4, "--ignore-eos", *options, "a")
        yield from (f"generate --json {field}" for field in json_fields(json.loads(line)))


def module_commands(model):
    for module in MODULE_COMMANDS:
        with (
            mock.patch.object(sys, "argv", [module, "--help"]),
            mock.patch.object(cli, "configure_output"),
            mock.patch("typer.rich_utils.MAX_WIDTH", 200),
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.suppress(SystemExit),
        ):
            runpy.run_module(module, run_name="__main__")
        text = re.sub(r"\x1b\[[\d;]*m", "", output.getvalue())
        yield from (f"python -m {module} {flag}" for flag in re.findall(r"(?m)^[│ *]+(--[a-z-]+)", text))


def vllm_plugin(model):
    """A class that the plugin knows refuses an unsupported vLLM by name, so this needs no real vLLM."""
    with mock.patch.dict(sys.modules, vllm=SimpleNamespace(__version__="0.0")):
        for name in PLUGIN_CLASSES:
            try:
                getattr(import_module("foredraft.vllm_plugin"), name)
            except foredraft.ForedraftError:
                yield f"foredraft.vllm_plugin.{name}"
    for name, default in vars(read_settings({}, needs_draft=False)).items():
        yield f"additional_config.foredraft.{name}: default {default!r}"


def environment(model):
    for variable in ("FOREDRAFT_CACHE", "XDG_CACHE_HOME"):
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
            os.environ.pop("FOREDRAFT_CACHE", None)
            os.environ[variable] = folder
            foredraft.LLM(CACHED_MODEL, method="plain", quantize="int8").close()
            if any(path.is_file() for path in Path(folder).rglob("*")):
                yield f"{variable} holds the quantised weights"
    for value in ("portable", "abacus"):
        with mock.patch.dict(os.environ, FOREDRAFT_ISA=value):
            try:
                foredraft.LLM(model, method="plain", device="cpu").close()
                yield f"FOREDRAFT_ISA={value} runs"
            except foredraft.ForedraftError:
                yield f"FOREDRAFT_ISA={value} is refused"


def server(model):
    options = ["--method", "chain", "--draft", model, "--draft-tokens", 2, "--threads", 1]
    with serving.command(model, *options, env=os.environ | {"FOREDRAFT_API_KEY": "key"}) as served:
        http = served.http
        yield f"FOREDRAFT_API_KEY: {http.get('/v1/models').status_code} without the key"
        http.headers["Authorization"] = "Bearer key"
        for route, bodies in REQUESTS.items():
            for body in bodies:
                for streaming in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
                    reply = http.post(route, json={"max_tokens": 8, "temperature": 0, "seed": 0} | body | streaming)
                    yield from _reply_facts(f"POST {route}", reply)
        for route in ("/", "/health", "/v1/models", f"/v1/models/{serving.NAME}", "/v1/models/other"):
            yield from _reply_facts(f"GET {route}", http.get(route))
        for family in text_string_to_metric_families(http.get("/metrics").text):
            yield from (f"GET /metrics {sample.name} {sorted(sample.labels)}" for sample in family.samples)
        schema = http.get("/openapi.json").json()
        for route in REQUESTS:
            body = schema["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
            yield from _request_fields(body, schema["components"]["schemas"], f"POST {route} takes ")


def _reply_facts(request, reply):
    media_type = reply.headers["content-type"].partition(";")[0]
    yield (name := f"{request} {reply.status_code} {media_type}")
    documents = [reply.text] if media_type == "application/json" else re.findall(r"(?m)^data: (\{.*)", reply.text)
    yield from (f"{name} {field}" for document in documents for field in json_fields(json.loads(document)))


def _request_fields(schema, definitions, path):
    """Walks an OpenAPI schema. The names of its components are private, so references are followed."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "properties" in schema:
        yield f"{path} requires {sorted(schema.get('required', []))}"
    elif "type" in schema:
        yield from (f"{path}: {value}" for value in schema.get("enum", [schema["type"]]))
    for name, field in schema.get("properties", {}).items():
        yield from _request_fields(field, definitions, f"{path}.{name}")
    for member in schema.get("anyOf", []):
        yield from _request_fields(member, definitions, path)
    if "items" in schema:
        yield from _request_fields(schema["items"], definitions, f"{path}[]")


PARTS = {
    part.__name__: part
    for part in (python_api, drafter_api, commands, module_commands, vllm_plugin, environment, server)
}
"""Each takes the folder of a tiny model, and yields facts."""
