"""What /metrics reports."""

import logging
import time
from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovenbird import Engine, Reply
from ovenbird.server.activity import CURRENT, Activity
from ovenbird.server.catalog import Catalog
from ovenbird.server.dialects import FORM_ROUTES, JSON_ROUTES
from ovenbird.server.http.wire import ends_response

log = logging.getLogger(__name__)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_HUNG_UP = 499  # nginx's status for a client that left before the end
_GAUGES = {
    "running": ("sequences_running", "Sequences in the batch."),
    "queued": ("sequences_queued", "Sequences that wait for a place in the batch."),
    "used_pages": ("cache_pages_used", "Pages that open requests hold."),
    "cached_pages": ("cache_pages_reusable", "Pages kept for their prefix, and given up on demand."),
    "total_pages": ("cache_pages", "Pages that the cache may have."),
    "cache_bytes": ("cache_bytes", "Memory that the cache takes."),
}


class Metrics(Collector):
    """The server's counters and gauges. Labels are routes, statuses and model names, so no client can add one."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._registry = registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "ovenbird_requests", "Requests that have ended.", ("route", "status"), registry=registry
        )
        self._durations = prometheus.Histogram(
            "ovenbird_request_seconds", "Time to the last byte.", ("route",), buckets=_SECONDS, registry=registry
        )
        self._tokens = prometheus.Counter(
            "ovenbird_tokens", "Tokens of finished replies.", ("model", "kind"), registry=registry
        )
        self._first_tokens = prometheus.Histogram(
            "ovenbird_first_token_seconds", "Time to the first token.", ("model",), buckets=_SECONDS, registry=registry
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        catalog.reply_listeners.append(self._count_reply)

    def response(self) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        models = [served for served in self._catalog.served.values() if not served.base]  # Adapters share its engine.
        runners = {served.name: served.runner for served in models}
        loaded = GaugeMetricFamily("ovenbird_model_loaded", "1 while the model is in memory.", labels=["model"])
        for model, runner in runners.items():
            loaded.add_metric([model], runner is not None)
        yield loaded
        engines = {served.slot: served.name for served in reversed(models) if served.is_loaded}  # each counted once
        stats = {model: runner.stats() for model in engines.values() if isinstance(runner := runners[model], Engine)}
        for field, (name, summary) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"ovenbird_{name}", summary, labels=["model"])
            for model, figures in stats.items():
                gauge.add_metric([model], getattr(figures, field))
            yield gauge

    def counting(self, app: ASGIApp) -> ASGIApp:
        """`app`, with its requests for work counted, timed and logged."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            route = scope.get("path")
            if scope["type"] != "http" or (route not in JSON_ROUTES and route not in FORM_ROUTES):
                return await app(scope, receive, send)
            start = time.perf_counter()
            announced = status = _HUNG_UP
            activity = Activity()
            token = CURRENT.set(activity)

            async def noting_status(message: Message) -> None:
                nonlocal announced, status
                if message["type"] == "http.response.start":
                    announced = message["status"]
                elif ends_response(message):
                    status = announced
                await send(message)

            try:
                await app(scope, receive, noting_status)
            finally:
                CURRENT.reset(token)
                seconds = time.perf_counter() - start
                self._requests.labels(route, status).inc()
                self._durations.labels(route).observe(seconds)
                log.info("%s %d %.3f s%s", route, status, seconds, f": {activity}" if activity.model else "")

        return counted

    def _count_reply(self, model: str, reply: Reply) -> None:
        for kind in ("prompt", "cached", "completion"):
            self._tokens.labels(model, kind).inc(getattr(reply.usage, f"{kind}_tokens"))
        self._first_tokens.labels(model).observe(reply.timings.first_token)
