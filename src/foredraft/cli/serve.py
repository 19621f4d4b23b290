"""`foredraft serve`: a server for the clients of OpenAI, Anthropic and Ollama."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from foredraft.cli.command import NAMED, Named
from foredraft.cli.options import ModelLoader, default_options, model_options, option_groups, panel, template_options
from foredraft.cli.replies import describe, settings_in_use
from foredraft.cli.terminal import exit_on_ctrl_c, notify
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams, check_int
from foredraft.server.settings import ANY_NAME, ServerSettings, is_loopback, parse_keep_alive
from foredraft.text.reply_formats import TOOL_FORMATS

_NAME_HELP = f"What requests call the model; '{ANY_NAME}' takes any name. Repeatable. Default: --model."
_FORMAT_HELP = f"How the model writes tool calls: {', '.join(TOOL_FORMATS)}. Default: by the chat template."
_SPECIAL_HELP = "Let text that spells a special token become that token in any message. Clients can then forge turns."
_KEY_HELP = "Ask for this bearer token on every route but /health and the page."

_limits, _several, _ray = panel("Limits"), panel("Several models"), panel("Ray")


@option_groups(model=partial(model_options, lookup_memory=False), defaults=default_options, template=template_options)
def serve(
    *,
    context: typer.Context,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")
    ] = ServerSettings.host,
    port: Annotated[int, typer.Option(help="The port to listen on. 0 takes any that is free.")] = ServerSettings.port,
    served_model_name: Annotated[list[str] | None, typer.Option(help=_NAME_HELP)] = None,
    api_key: Annotated[str | None, typer.Option(help=_KEY_HELP, envvar="FOREDRAFT_API_KEY")] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web origin that may call, or *. Repeatable.")
    ] = None,
    tool_format: Annotated[str | None, typer.Option(help=_FORMAT_HELP)] = None,
    parse_special: Annotated[bool, typer.Option("--parse-special", help=_SPECIAL_HELP)] = False,
    max_grammar_seconds: Annotated[
        float, _limits("The most processor time to compile a request's schemas or grammar.")
    ] = ServerSettings.max_grammar_seconds,
    max_body_bytes: Annotated[int, _limits("The largest request body.")] = ServerSettings.max_body_bytes,
    max_queue: Annotated[
        int, _limits("The most samples that may wait behind a full batch.")
    ] = ServerSettings.max_queue,
    max_samples: Annotated[int, _limits("The most samples in a request.")] = ServerSettings.max_samples,
    max_particles: Annotated[int, _limits("The most particles in an SMC-SD request.")] = ServerSettings.max_particles,
    drain_seconds: Annotated[int, _limits("How long open requests get after SIGTERM.")] = ServerSettings.drain_seconds,
    max_models: Annotated[int, _several("The most models that are loaded at once.")] = ServerSettings.max_models,
    keep_alive: Annotated[str, _several("How long an idle model stays loaded: 90s, 2h, or -1 for ever.")] = "5m",
    replicas: Annotated[int | None, _ray("Run this many replicas on Ray Serve.")] = None,
    ray_address: Annotated[str | None, _ray("A running cluster. Default: start one on this machine.")] = None,
    model: ModelLoader,
    defaults: dict[str, Any],
    template: dict[str, Any],
) -> None:
    """Serve models over the protocols of OpenAI, Anthropic and Ollama, with a page to chat on.

    A single model is loaded at the start, and stays. Several, or with none all on disk, are loaded on demand.

    \b
    foredraft serve
    foredraft serve HuggingFaceTB/SmolLM2-1.7B-Instruct
    foredraft serve MODEL OTHER --quantize int8 --host 0.0.0.0 --api-key KEY
    """
    named: Named = context.meta[NAMED]
    names, has_one = served_model_name or [], len(named.models) == 1
    if not has_one and (names or replicas or ray_address):
        raise ForedraftError("--served-model-name, --replicas and --ray-address are for one model; name just one")
    own = [name for name in names if name != ANY_NAME] or named.models * has_one
    settings = ServerSettings(
        names=[*dict.fromkeys([*own, *names])],
        host=host,
        port=port,
        api_key=api_key,
        allowed_origins=[origin.rstrip("/") for origin in allow_origin or ()],
        tool_format=tool_format,
        parse_special=parse_special,
        max_grammar_seconds=max_grammar_seconds,
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        max_samples=max_samples,
        max_particles=max_particles,
        drain_seconds=drain_seconds,
        max_models=max_models,
        keep_alive=parse_keep_alive(keep_alive) or 0.0,
        **defaults,
        **template,
    )
    if replicas is not None:
        check_int("--replicas", replicas, 1, 1024)
    if ray_address is not None and not ray_address.strip():
        raise ForedraftError("--ray-address is empty; give HOST:PORT, or auto")

    if context.obj:
        return context.obj.serve(model, settings)  # type: ignore[no-any-return]

    def announce(url: str) -> None:
        if api_key is None and not is_loopback(host):
            notify("note: anyone who can reach this address can use the model; set --api-key to prevent that")
        notify(f"Serving {', '.join(settings.names[:1] or named.models) or 'every model on disk'} at {url}")

    if not has_one:
        return _serve_several(named, model, settings, announce)
    if replicas or ray_address:
        with exit_on_ctrl_c():
            from foredraft.server import cluster
        return cluster.run(model.config, model.surroundings, settings, replicas or 1, ray_address, announce)
    with exit_on_ctrl_c():
        from foredraft.server import local
    with local.bind(settings) as listener, model.load() as runtime:
        from foredraft.server.app import make_app

        def announce_with_settings() -> None:
            announce(settings.url(listener.getsockname()[1]))
            notify(f"[{describe(settings_in_use(runtime, SamplingParams(**settings.sampling)))}]")

        local.run(make_app(runtime, settings), settings, listener, announce_with_settings)


def _serve_several(named: Named, model: ModelLoader, settings: ServerSettings, announce: Callable[[str], None]) -> None:
    """This process loads no model. Even those that are named are downloaded by others, which keeps it small."""
    with exit_on_ctrl_c():
        from foredraft.server import local
        from foredraft.server.front import make_front
        from foredraft.server.pool import Pool
        from foredraft.server.shelf import Shelf

    with local.bind(settings) as listener:
        drafter = "--drafter" if model.config.chosen_method().kinds and not model.config.draft else "--no-drafter"
        for name in named.models:
            if status := subprocess.call([sys.executable, "-P", "-m", "foredraft", "pull", drafter, "--", name]):
                raise typer.Exit(status)
        pool = Pool([sys.executable, "-P", "-m", "foredraft.cli.worker"], named.arguments, settings)
        shelf = Shelf(pool, named.models or [*named.config.models], with_downloads=not named.models)
        app = make_front(pool, shelf, settings)
        local.run(app, settings, listener, lambda: announce(settings.url(listener.getsockname()[1])))
