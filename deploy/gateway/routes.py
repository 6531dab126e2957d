"""The HTTP routes. Add a route to `api_routes` if it needs the API key, else to `public_routes`."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import to_json

from foveate.deploy.gateway.gateway import Gateway
from foveate.deploy.gateway.playground import content_security_policy, playground_page
from foveate.deploy.messages import OutputDelta
from foveate.deploy.metrics.prometheus import exposition
from foveate.deploy.metrics.reports import EngineReport
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.replies import ChatReply, CompletionReply, Reply, token_count
from foveate.deploy.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from foveate.deploy.protocol.responses_api.reply import ResponsesReply
from foveate.deploy.protocol.responses_api.request import ResponsesRequest

# Listed in /openapi.json.
REQUEST_BODIES = (
    ChatRequest,
    CompletionRequest,
    ResponsesRequest,
    TokenizeRequest,
    DetokenizeRequest,
)


async def _request_scope() -> AsyncIterator[contextlib.AsyncExitStack]:
    """Closes once the response is sent, or the client has disconnected."""
    async with contextlib.AsyncExitStack() as scope:
        yield scope


RequestScope = Annotated[contextlib.AsyncExitStack, Depends(_request_scope)]


def api_routes(gateway: Gateway) -> APIRouter:
    async def authorize(request: Request) -> None:
        if not gateway.keys.is_authorized(request.headers.get("authorization", "")):
            raise ApiError(
                401,
                "The API key is missing or wrong: send Authorization: Bearer <key>.",
                code="invalid_api_key",
            )

    router = APIRouter(dependencies=[Depends(authorize)])

    def success(response: Response) -> Response:
        gateway.http_responses[200] += 1
        return response

    async def respond(
        request: Request,
        reply: Reply | ResponsesReply,
        deltas: AsyncIterator[OutputDelta],
        stream: bool,
    ) -> Response:
        first = await anext(deltas)  # so that a refused request gets an error status, not a stream
        if not stream:
            await anext(deltas, None)
            return success(json_response(reply.whole(first)))
        request.state.reply = reply  # `RequestCutoff` ends the stream in its format
        events = _sse_events(reply, first, deltas)
        return success(
            StreamingResponse(events, 200, {"X-Accel-Buffering": "no"}, "text/event-stream")
        )

    @router.post("/v1/chat/completions", openapi_extra=_body_schema(ChatRequest))
    async def chat(request: Request, scope: RequestScope) -> Response:
        body, model, deltas = await gateway.submit(request, ChatRequest, "generate", scope)
        return await respond(request, ChatReply(body, model), deltas, body.stream)

    @router.post("/v1/completions", openapi_extra=_body_schema(CompletionRequest))
    async def complete(request: Request, scope: RequestScope) -> Response:
        body, model, deltas = await gateway.submit(request, CompletionRequest, "generate", scope)
        return await respond(request, CompletionReply(body, model), deltas, body.stream)

    @router.post("/v1/responses", openapi_extra=_body_schema(ResponsesRequest))
    async def create_response(request: Request, scope: RequestScope) -> Response:
        body, model, deltas = await gateway.submit(request, ResponsesRequest, "generate", scope)
        return await respond(request, ResponsesReply(body, model), deltas, body.stream)

    @router.api_route(
        "/v1/responses/{_:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
    )
    async def stored_response() -> Response:
        raise ApiError(404, "Foveate stores no responses: it has only POST /v1/responses.")

    @router.post("/detokenize", openapi_extra=_body_schema(DetokenizeRequest))
    async def detokenize(request: Request, scope: RequestScope) -> Response:
        _, _, replies = await gateway.submit(request, DetokenizeRequest, "detokenize", scope)
        (text,) = [reply async for reply in replies]
        return success(json_response({"prompt": text}))

    @router.post("/tokenize", openapi_extra=_body_schema(TokenizeRequest))
    async def tokenize(request: Request, scope: RequestScope) -> Response:
        _, _, replies = await gateway.submit(request, TokenizeRequest, "measure", scope)
        (measured,) = [reply async for reply in replies]
        return success(json_response(token_count(*measured)))

    @router.get("/v1/models")
    async def list_models() -> Response:
        cards = [_model_card(gateway, name) for name in gateway.models_by_name]
        return success(json_response({"object": "list", "data": cards}))

    @router.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return success(json_response(_model_card(gateway, name)))

    return router


def public_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    playground = playground_page()
    playground_headers = {"Content-Security-Policy": content_security_policy(playground)}

    @router.get("/", response_class=HTMLResponse)
    async def show_playground() -> Response:
        return HTMLResponse(playground, headers=playground_headers)

    @router.get("/health")
    async def health(request: Request, model: str | None = None) -> Response:
        models = gateway.models if model is None else [gateway.find_model(model)]
        states = {served.name: await served.state() for served in models}
        is_healthy = all(state.can_answer for state in states.values()) and not gateway.is_draining
        # A cause can name folders and nodes, so it needs the API key.
        show_cause = gateway.keys.is_authorized(request.headers.get("authorization", ""))
        details = {
            name: {"state": state.name, "replicas": state.replicas}
            | ({"cause": state.cause} if state.cause and show_cause else {})
            for name, state in states.items()
        }
        return json_response(
            {"draining": gateway.is_draining, "models": details}, 200 if is_healthy else 503
        )

    @router.get("/metrics")
    async def metrics() -> Response:
        replicas = {model.name: (await model.state()).replicas for model in gateway.models}
        return Response(
            exposition(gateway.reports(), replicas), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    return router


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, "application/json")


async def _sse_events(
    reply: Reply | ResponsesReply, first: OutputDelta, rest: AsyncIterator[OutputDelta]
) -> AsyncIterator[bytes]:
    try:
        yield b"".join(map(_sse_event, reply.chunks(first)))
        async for delta in rest:
            yield b"".join(map(_sse_event, reply.chunks(delta)))
        last = list(reply.last_chunks())
    except ApiError as error:
        last = [reply.error_chunk(error)]
    yield sse_ending(last)


def sse_ending(last_chunks: list[dict[str, Any]]) -> bytes:
    return b"".join(map(_sse_event, last_chunks)) + b"data: [DONE]\n\n"


def _sse_event(chunk: dict[str, Any]) -> bytes:
    # ASCII only, since some clients treat characters such as U+2028 as the end of a line.
    name = f"event: {chunk['type']}\n".encode() if "type" in chunk else b""
    return name + b"data: " + to_json(chunk, ensure_ascii=True) + b"\n\n"


def _model_card(gateway: Gateway, name: str) -> dict[str, Any]:
    model = gateway.find_model(name)
    context_lengths = [
        report.max_model_len
        for report in gateway.reports().values()
        if isinstance(report, EngineReport) and report.model == model.name
    ]
    adapter = (model.config.options.lora_modules or {}).get(name)
    return {
        "id": name,
        "object": "model",
        "created": gateway.start_time,
        "owned_by": "foveate",
        "root": adapter or str(model.config.options.model),
        "parent": model.name if adapter else None,
        "detail": model.config.options.detail,
        "max_model_len": min(context_lengths, default=model.config.options.max_model_len),
    }


def _body_schema(body: type) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
