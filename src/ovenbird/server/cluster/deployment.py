"""The server as a Ray Serve application: a gateway that guards and routes, in front of replicas that answer."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovenbird.server.catalog import Catalog
from ovenbird.server.cluster.routing import prefix_key
from ovenbird.server.config import Access, Models
from ovenbird.server.errors import ApiError
from ovenbird.server.http.app import create_app
from ovenbird.server.http.guards import guard
from ovenbird.server.http.metrics import Metrics
from ovenbird.server.http.wire import dialect_for, ends_response, error_response, framed
from ovenbird.server.workers import WORKERS

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_RELAYED = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")
_REQUESTS_PER_REPLICA = 64  # Beyond this, a request gives up its cached prefix and goes to the next replica.


def build_application(models: Models, access: Access, replicas: int) -> Any:
    """A replica with `threads` reserves that many cores. Without, it uses a whole machine."""
    threads = models.options.get("threads")
    common = {"graceful_shutdown_timeout_s": access.drain_seconds, "logging_config": {"enable_access_log": False}}
    replica = serve.deployment(Replica).options(
        num_replicas=replicas,
        ray_actor_options={"num_cpus": threads or 1},
        **({} if threads else {"max_replicas_per_node": 1}),
        max_ongoing_requests=_REQUESTS_PER_REPLICA,
        max_constructor_retry_count=replicas,
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER),
        health_check_period_s=2,
        **common,
    )
    gateway = serve.deployment(serve.ingress()(Gateway)).options(
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * access.max_requests + 16,  # so that the excess reaches the guard, and its 429
        **common,
    )
    return gateway.bind(replica.bind(models), access)


class Replica:
    """One copy of the server. It runs the routes, and sends their ASGI messages back as a stream."""

    def __init__(self, models: Models) -> None:
        _listen_on_the_nodes_address_only()
        catalog = Catalog(models)
        metrics = Metrics(catalog)
        self._app = metrics.counting(create_app(catalog, metrics))
        self._signature = (b"x-replica", serve.get_replica_context().replica_id.unique_id.encode())

    async def __call__(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        messages: asyncio.Queue[Message | None] = asyncio.Queue()

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        answering = asyncio.ensure_future(self._app(scope, receive, messages.put))
        answering.add_done_callback(lambda _: messages.put_nowait(None))
        try:
            while message := await messages.get():
                yield {**message, "headers": [*message["headers"], self._signature]} if "status" in message else message
            await answering
        finally:
            answering.cancel()


class Gateway:
    """The router in front of the replicas. Ray's own picks one before it has read the body, so not by prefix."""

    def __init__(self, replicas: Any, access: Access) -> None:
        _listen_on_the_nodes_address_only()
        self._replicas = replicas
        self._access = access

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return Router(default=guard(self._relay, self._access))

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, receive).body()
        except ApiError as error:
            return await error_response(error, scope)(scope, receive, send)
        replicas = self._replicas.options(stream=True, session_id=await WORKERS.run(prefix_key, body))
        messages = replicas.remote({name: scope[name] for name in _RELAYED}, body)
        # The status line is held back until there is a body, so that a failure can always be reported.
        start = None
        is_streaming = False
        try:
            async for message in messages:
                if "status" in message:
                    start = message
                    continue
                if not is_streaming and start:
                    await send(start)
                is_streaming = True
                await send(message)
                if ends_response(message):
                    return None
        except (RayError, RayServeException):
            failure = ApiError("the replica that had this request has failed; send it again", status=503)
            if not is_streaming:
                return await error_response(failure, scope)(scope, receive, send)
            dialect = dialect_for(scope)
            await send({"type": "http.response.body", "body": framed(dialect.error_body(failure), dialect)})
        finally:
            messages.cancel()


def _listen_on_the_nodes_address_only() -> None:
    """After a deployment's constructor, Serve opens a gRPC port on every interface, even in a cluster on loopback."""
    address = build_address(ray.util.get_node_ip_address(), 0)
    serve._private.replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)
