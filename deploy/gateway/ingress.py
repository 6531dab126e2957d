"""The gateway's Serve deployment: the FastAPI application, its middleware and error handlers."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from foveate.deploy.gateway.disconnects import end_on_disconnect
from foveate.deploy.gateway.gateway import Gateway
from foveate.deploy.gateway.pacing import answer_pings
from foveate.deploy.gateway.routes import REQUEST_BODIES, api_routes, json_response, public_routes
from foveate.deploy.gateway.shutdown import RequestCutoff
from foveate.deploy.protocol.errors import ApiError


class GatewayIngress(Gateway):
    def __serve_build_asgi_app__(self) -> FastAPI:
        """Serve calls this after the constructor."""
        # FastAPI's documentation pages load scripts from other sites.
        app = FastAPI(title="Foveate", version=version("foveate"), docs_url=None, redoc_url=None)
        app.include_router(api_routes(self))
        app.include_router(public_routes(self))
        app.add_middleware(end_on_disconnect)
        self._cutoff = RequestCutoff()
        app.add_middleware(self._cutoff.middleware)
        if origins := self.config.allowed_origins:
            app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
        capacity = sum(model.max_requests for model in self.config.models)
        app.add_middleware(answer_pings, capacity, self._count_proxy_refusals)
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, self._error_response)
        # The routes parse their bodies themselves, so FastAPI does not know these schemas.
        _, schemas = models_json_schema(
            [(body, "validation") for body in REQUEST_BODIES],
            ref_template="#/components/schemas/{model}",
        )
        components = app.openapi().setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas["$defs"])
        return app

    async def cut_off(self) -> None:
        """Ends every unfinished request with an error."""
        self._cutoff.cut_off_all()

    def _count_proxy_refusals(self, count: int) -> None:
        if count:
            self.http_responses[429] += count
            # The proxy reads no body, so the model is taken to be the one with the fullest queue.
            queues = (model.queue for model in self.models)
            max(
                queues, key=lambda queue: queue.num_requests / queue.max_requests
            ).rejections += count

    async def _error_response(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            cause = f"{error.detail}: {request.method} {request.url.path[:200]}"
            error = ApiError(error.status_code, f"{cause}. /openapi.json lists the routes.")
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"The server failed ({type(error).__name__}): see its log.")
        self.http_responses[error.status] += 1
        return json_response(error.body, error.status, error.headers)
