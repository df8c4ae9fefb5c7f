"""Serving from a Ray cluster: joining or starting one, and leaving it."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ovenbird.base.errors import DeviceError
from ovenbird.base.host import usable_cores
from ovenbird.server.config import Access, Models
from ovenbird.server.http.standalone import bind

_APPLICATION = "ovenbird"
_STOPPING_SECONDS = 10
# Ray reads these as it is imported, and its processes inherit them.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_SERVE_LOG_TO_STDERR": "0"}
# Despite its name, this holds on Linux too: bind to loopback, and do not look for a route to the internet.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOGGING = {"logging_level": "warning", "log_to_driver": False}


def serve(
    models: Models, access: Access, on_ready: Callable[[str], None], *, replicas: int, address: str | None
) -> None:
    """Serve until SIGTERM or Ctrl-C, on the cluster at `address` or else on a private one. `on_ready` gets the URL."""
    os.environ.update(_QUIET if address else _QUIET | _LOOPBACK_ONLY)
    import ray
    import ray.serve

    from ovenbird.server.cluster.deployment import build_application

    logging.getLogger("ray.serve").disabled = True  # It announces each step, and a URL before that is ready.
    if address:
        ray.init(address, **_LOGGING)
    else:
        threads = models.options.get("threads") or max(1, usable_cores() // replicas)
        models = replace(models, options={**models.options, "threads": threads})
        with bind(access) as listener:  # held, or one of Ray's many sockets may be given the same port
            access = replace(access, port=listener.getsockname()[1])
            _start_private_cluster(cores=replicas * threads)
    try:
        ray.serve.start("HeadOnly", {"host": access.host, "port": access.port})
        try:
            ray.serve.run(build_application(models, access, replicas), name=_APPLICATION)
        except RuntimeError as error:
            raise DeviceError(f"the replicas did not start: {_cause_of(error)}") from error
        stopping = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopping.set())
        on_ready(access.url)
        stopping.wait()
    finally:
        _drain(access.drain_seconds)
        ray.shutdown()


def _cause_of(error: RuntimeError) -> str:
    """A deployment's status holds its constructor's traceback, which ends with the cause."""
    import ray.serve

    application = ray.serve.status().applications.get(_APPLICATION)
    reports = [one.message for one in application.deployments.values()] if application else []
    report = next((report for report in reports if "Traceback" in report), str(error))
    return report.strip().splitlines()[-1]


def _drain(seconds: int) -> None:
    """Serve's own wait for a deletion gives up after a minute, however long the replicas were allowed."""
    import ray.serve

    ray.serve.delete(_APPLICATION, _blocking=False)
    deadline = time.monotonic() + seconds + _STOPPING_SECONDS
    while _APPLICATION in ray.serve.status().applications and time.monotonic() < deadline:
        time.sleep(0.2)


def _start_private_cluster(cores: int) -> None:
    import ray
    from ray._private.node import Node

    # Even with the dashboard and the usage statistics off, Ray starts a process for them, which asks the metadata
    # services of three clouds where it is. Serve does not need that process, and no option leaves it out.
    # This replaces a private method, which is why pyproject.toml pins Ray to one minor version.
    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None
    try:
        ray.init("local", num_cpus=cores, include_dashboard=False, **_LOGGING)
    finally:
        Node.start_api_server = start_api_server
