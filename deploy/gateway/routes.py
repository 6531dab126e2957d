"""The HTTP routes."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from importlib.metadata import version
from importlib.resources import files
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, StreamingResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from pydantic_core import to_json
from ray.exceptions import TaskCancelledError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from foveate.deploy.messages import OutputDelta
from foveate.deploy.metrics.prometheus import exposition
from foveate.deploy.metrics.reports import EngineReport
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.requests import ChatRequest, CompletionRequest, TokenizeRequest
from foveate.deploy.protocol.responses import ChatReply, CompletionReply, Reply, token_count

if TYPE_CHECKING:
    from foveate.deploy.gateway.gateway import Gateway

_BODIES = (ChatRequest, CompletionRequest, TokenizeRequest)
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)


async def _until_sent() -> AsyncIterator[contextlib.AsyncExitStack]:
    """Closes once the response is sent, or the client has hung up."""
    async with contextlib.AsyncExitStack() as held:
        yield held


Held = Annotated[contextlib.AsyncExitStack, Depends(_until_sent)]


def _quiet_hang_ups(app: ASGIApp) -> ASGIApp:
    """Serve may cancel a request's calls before its task. That is no fault, and nobody listens."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except TaskCancelledError:
            raise asyncio.CancelledError from None

    return call


def web_app(gateway: "Gateway") -> FastAPI:
    # FastAPI's own pages load their scripts from other sites.
    app = FastAPI(title="Foveate", version=version("foveate"), docs_url=None, redoc_url=None)
    app.include_router(_api(gateway))
    app.include_router(_open_pages(gateway))
    app.add_middleware(_quiet_hang_ups)
    if origins := gateway.config.allowed_origins:
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            cause = f"{error.detail}: {request.method} {request.url.path[:200]}"
            error = ApiError(error.status_code, f"{cause}. /openapi.json lists the routes.")
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"The server failed ({type(error).__name__}): see its log.")
        gateway.responses[error.status] += 1
        return _json(error.body, error.status, error.headers)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, explain)
    _, schemas = models_json_schema(
        [(body, "validation") for body in _BODIES], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _api(gateway: "Gateway") -> APIRouter:
    async def authorize(request: Request) -> None:
        if not gateway.keys.is_authorized(request.headers.get("authorization", "")):
            message = "The API key is missing or wrong: send Authorization: Bearer <key>."
            raise ApiError(401, message, code="invalid_api_key")

    api = APIRouter(dependencies=[Depends(authorize)])

    def success(response: Response) -> Response:
        gateway.responses[200] += 1
        return response

    async def answer(reply: Reply, updates: AsyncIterator[OutputDelta], stream: bool) -> Response:
        first = await anext(updates)  # so that a refusal has its own status, also in a stream
        if not stream:
            await anext(updates, None)
            return success(_json(reply.whole(first)))
        events, headers = _events(reply, first, updates), {"X-Accel-Buffering": "no"}
        return success(StreamingResponse(events, 200, headers, "text/event-stream"))

    @api.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
    async def chat(request: Request, held: Held) -> Response:
        body, model, updates = await gateway.accept(request, ChatRequest, "generate", held)
        return await answer(ChatReply(body, model), updates, body.stream)

    @api.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
    async def complete(request: Request, held: Held) -> Response:
        body, model, updates = await gateway.accept(request, CompletionRequest, "generate", held)
        return await answer(CompletionReply(body, model), updates, body.stream)

    @api.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
    async def tokenize(request: Request, held: Held) -> Response:
        _, _, replies = await gateway.accept(request, TokenizeRequest, "measure", held)
        (measured,) = [reply async for reply in replies]
        return success(_json(token_count(*measured)))

    @api.get("/v1/models")
    async def list_models() -> Response:
        cards = [_card(gateway, name) for name in gateway.by_name]
        return success(_json({"object": "list", "data": cards}))

    @api.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return success(_json(_card(gateway, name)))

    return api


def _open_pages(gateway: "Gateway") -> APIRouter:
    pages, playground = (
        APIRouter(),
        (files("foveate.deploy.gateway") / "playground.html").read_bytes(),
    )

    @pages.get("/", response_class=HTMLResponse)
    async def show_playground() -> Response:
        return HTMLResponse(playground, headers={"Content-Security-Policy": _PAGE_POLICY})

    @pages.get("/health")
    async def health(request: Request, model: str | None = None) -> Response:
        models = gateway.models if model is None else [gateway.find(model)]
        states = {own.name: await own.state() for own in models}
        is_well = all(state.can_answer for state in states.values()) and not gateway.is_draining
        # A cause can name folders and nodes.
        may_know = gateway.keys.is_authorized(request.headers.get("authorization", ""))
        shown = {
            name: {"state": own.name, "replicas": own.replicas}
            | ({"cause": own.cause} if own.cause and may_know else {})
            for name, own in states.items()
        }
        return _json({"draining": gateway.is_draining, "models": shown}, 200 if is_well else 503)

    @pages.get("/metrics")
    async def metrics() -> Response:
        replicas = {model.name: (await model.state()).replicas for model in gateway.models}
        text = exposition(gateway.reports(), replicas)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return pages


async def _events(
    reply: Reply, first: OutputDelta, rest: AsyncIterator[OutputDelta]
) -> AsyncIterator[bytes]:
    try:
        yield b"".join(map(_event, reply.chunks(first)))
        async for update in rest:
            yield b"".join(map(_event, reply.chunks(update)))
        last = list(reply.last_chunks())
    except ApiError as error:
        last = [error.body]
    yield b"".join(itertools.chain(map(_event, last), [b"data: [DONE]\n\n"]))


def _event(chunk: dict[str, Any]) -> bytes:
    # In ASCII, since some clients take U+2028 and its like for the end of a line.
    return b"data: " + to_json(chunk, ensure_ascii=True) + b"\n\n"


def _card(gateway: "Gateway", name: str) -> dict[str, Any]:
    model, reports = gateway.find(name), gateway.reports().values()
    contexts = [
        r.max_model_len for r in reports if type(r) is EngineReport and r.model == model.name
    ]
    return {
        "id": name,
        "object": "model",
        "created": gateway.started,
        "owned_by": "foveate",
        "max_model_len": min(contexts, default=model.config.options.max_model_len),
    }


def _takes(body: type) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
