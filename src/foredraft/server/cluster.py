"""Serves the same app from replicas on Ray Serve. Each loads the model itself, and Ray's proxy shares out requests."""

import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from foredraft.errors import ForedraftError
from foredraft.methods import D2SDSettings
from foredraft.ops.cores import usable_cores
from foredraft.params import LARGEST_MAX_BATCH
from foredraft.runtime.config import RuntimeConfig, Surroundings
from foredraft.server.local import bind
from foredraft.server.settings import ServerSettings, is_loopback

_APP = "foredraft"
_REMEDY = "install a supported version with `pip install 'foredraft[ray]'`"
_PATIENCE = (
    10  # Replacing a replica ends its requests, so a slow step gets this many times as long as /health gives it.
)
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


class Replica:
    """A Ray Serve deployment that loads the model and serves the application."""

    def __init__(self, config: RuntimeConfig, surroundings: Surroundings, settings: ServerSettings) -> None:
        from ray import serve, util

        from foredraft.runtime.everyday import load_with_everyday_sampling
        from foredraft.server.app import make_app

        self._is_local = is_loopback(util.get_node_ip_address())  # The whole cluster is then this machine.
        if self._is_local:
            _keep_replica_on_loopback()
        logger, handler = logging.getLogger("foredraft"), BufferingHandler(sys.maxsize)
        logger.addHandler(handler)
        try:
            runtime = load_with_everyday_sampling(config, surroundings)
        finally:
            logger.removeHandler(handler)
        self._notices = [record.getMessage() for record in handler.buffer]
        self._app = make_app(runtime, settings, serve.get_replica_context().replica_id.unique_id)

    def notices(self) -> list[str]:
        """What loading the model had to say, such as a fall to the CPU. Nobody sees a replica's own output."""
        return self._notices

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    def check_health(self) -> None:
        """Ray replaces a replica whose engine has died or is stuck, or that listens where it should not."""
        if self._is_local:
            _check_loopback([psutil.Process()])
        if failure := self._app.state.runner.trouble(_PATIENCE):
            raise RuntimeError(str(failure))


def run(
    config: RuntimeConfig,
    surroundings: Surroundings,
    settings: ServerSettings,
    replicas: int,
    address: str | None,
    announce: Callable[[str], None],
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then drain the replicas. A cluster that was already running stays up."""
    config = _for_replicas(config, None if address else max(1, usable_cores() // replicas))
    if not settings.port:
        raise ForedraftError("Ray's proxies need a known port; give --port another number than 0")
    if address is None:
        bind(settings).close()
    wanted = config.threads or 1
    ray = _connect(address, replicas * wanted)
    from ray import serve

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    joins = _joins_serve(settings)
    try:
        if (cores := ray.cluster_resources().get("CPU", 0)) < replicas * wanted:
            logging.getLogger("foredraft").warning(
                "the replicas need %d cores and the cluster has %d; waiting for it to grow", replicas * wanted, cores
            )
        deployment = serve.deployment(
            serve.ingress()(Replica),
            num_replicas=replicas,
            ray_actor_options={"num_cpus": wanted, "num_gpus": _gpus(config, ray.cluster_resources().get("GPU", 0))},
            # This exceeds the replica's own limit, so that refusals come from the replica, in OpenAI's format.
            max_ongoing_requests=2 * ((config.max_batch or LARGEST_MAX_BATCH) + settings.max_queue) + 16,
            graceful_shutdown_timeout_s=settings.drain_seconds,
            health_check_period_s=2,
            max_constructor_retry_count=2,
            logging_config=_LOGGING,
        )
        try:
            serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=_LOGGING)
            handle = serve.run(deployment.bind(config, surroundings, settings), name=_APP)
        except RuntimeError as error:
            reason = str(error).strip().rpartition("Error: ")[2].partition("\n")[0]
            raise ForedraftError(f"the replicas did not start: {reason}") from None
        for notice in handle.notices.remote().result():
            logging.getLogger("foredraft").warning("%s", notice)
        if address is None:
            _check_loopback(psutil.Process().children(recursive=True), settings.port)
        stop = threading.Event()
        for kind in (signal.SIGTERM, signal.SIGINT):
            signal.signal(kind, lambda *_: stop.set())
        announce(settings.url(settings.port))
        stop.wait()
    finally:
        serve.delete(_APP)
        if not (joins or serve.status().applications):
            serve.shutdown()
        ray.shutdown()


def _joins_serve(settings: ServerSettings) -> bool:
    """Return True if Serve already runs on the cluster. Its proxies then keep their address, so ours must match."""
    from ray import serve
    from ray.serve.context import _get_global_client

    if (client := _get_global_client(raise_if_no_controller_running=False)) is None:
        return False
    if (host := client.http_config.host, port := client.http_config.port) != (settings.host, settings.port):
        raise ForedraftError(
            f"Ray Serve already listens on this cluster; use --host {host} --port {port}, or shut it down first"
        )
    if _APP in serve.status().applications:
        raise ForedraftError(
            "foredraft already serves on this cluster; stop that command first, or remove its deployment with "
            f"ray.serve.delete({_APP!r})"
        )
    return True


def _keep_replica_on_loopback() -> None:
    """After its constructor, a replica opens a gRPC port on every interface, and Ray has no setting against that."""
    from ray.serve._private import replica

    listen = _private(replica, "add_port_to_grpc_server")
    replica.add_port_to_grpc_server = lambda server, _: listen(server, "127.0.0.1:0")


def _private(owner: object, name: str) -> Any:
    """Return one of Ray's private names, on which keeping it to this machine depends."""
    if not hasattr(owner, name):
        raise ForedraftError(f"this Ray has no {name}, so it cannot be kept on loopback; {_REMEDY}")
    return getattr(owner, name)


def _check_loopback(processes: Iterable[psutil.Process], http_port: int | None = None) -> None:
    """Raise if one of the processes listens beyond this machine, other than on the port that the user chose."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for link in process.net_connections("tcp"):
                host, port = link.laddr.ip.removeprefix("::ffff:"), link.laddr.port
                if link.status == psutil.CONN_LISTEN and port != http_port and not is_loopback(host):
                    raise ForedraftError(f"Ray listens at {host} port {port}, beyond loopback; {_REMEDY}")


def _gpus(config: RuntimeConfig, available: float) -> int:
    """Count the GPUs that each replica reserves. Ray hides the others from it, and numbers its own from 0."""
    names = ["cuda" if config.device == "auto" else config.device, config.draft_device or ""]
    indices = [int(found[1] or 0) for name in names if (found := re.fullmatch(r"cuda(?::(\d+))?", name))]
    return 1 + max(indices) if indices and available else 0


def _for_replicas(config: RuntimeConfig, threads: int | None) -> RuntimeConfig:
    """Make paths absolute, since replicas have another working folder, and give the default number of threads."""
    if isinstance(method := config.method, D2SDSettings):
        method = replace(method, second=_absolute(method.second))
    elif isinstance(method, str) and ".py:" in method:
        file, _, name = method.rpartition(":")
        method = f"{_absolute(file)}:{name}"
    model, draft = _absolute(config.model), _absolute(config.draft)
    return replace(config, model=model, draft=draft, method=method, threads=config.threads or threads)


def _absolute(name: Any) -> Any:
    """Make a path absolute, and leave a hub name as it is."""
    return str(path.absolute()) if name and (path := Path(name).expanduser()).exists() else name


def _connect(address: str | None, cores: int) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps Ray's ports on loopback.
    try:
        import ray.serve
    except ImportError:
        raise ForedraftError("replicas need Ray Serve; run `pip install 'foredraft[ray]'`") from None

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        from ray._private import node, ray_constants

        if _private(ray_constants, "ENABLE_RAY_CLUSTER"):
            raise ForedraftError("Ray was imported before it could be kept on loopback; serve from a new process")
        _private(node.Node, "start_api_server")
        # Without a dashboard, Ray's API server exists only for usage reports. It is not started, because it queries
        # cloud metadata services even when those reports are off.
        with mock.patch.object(node.Node, "start_api_server"):
            ray.init("local", num_cpus=cores, include_dashboard=False, object_store_memory=200 << 20, **quiet)
        return ray
    try:
        host, _, port = address.rpartition("://")[2].rpartition(":")
        if port.isdecimal():  # Fail quickly here, because Ray would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, **quiet)
    except (OSError, ValueError, OverflowError) as error:
        if isinstance(error, ray.exceptions.AuthenticationError):
            raise ForedraftError(
                f"Ray at {address} did not authenticate this machine; set RAY_AUTH_TOKEN to what `ray get-auth-token` "
                "prints on its head, or RAY_AUTH_MODE=disabled if it was started so"
            ) from None
        reason = str(error).partition("\n")[0]
        raise ForedraftError(f"cannot reach Ray at {address} ({reason}); check --ray-address") from None
    return ray
