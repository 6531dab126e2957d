"""The Serve deployment that speaks HTTP. It checks and admits requests, and runs no model."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from ray import serve
from ray.serve.handle import DeploymentHandle

from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.admission import AdmissionQueue
from foveate.deploy.gateway.auth import ApiKeys
from foveate.deploy.gateway.bodies import read_body
from foveate.deploy.gateway.deployment_states import DeploymentStateCache
from foveate.deploy.gateway.media import MediaLoader
from foveate.deploy.gateway.replica_router import affinity_key
from foveate.deploy.gateway.served_model import ServedModel
from foveate.deploy.messages import ReplicaRequest, RequestId
from foveate.deploy.metrics.reports import (
    EngineReport,
    GatewayReport,
    Report,
    Reports,
    keep_reporting,
    own_replica,
)
from foveate.deploy.protocol.errors import ApiError, unknown_model
from foveate.deploy.protocol.requests import Body, Conversation, Sampling

Parsed = TypeVar("Parsed", bound=Body)


class Gateway:
    def __init__(
        self, config: ServerConfig, keys: ApiKeys, handles: Mapping[str, DeploymentHandle[Any]]
    ) -> None:
        keys.add_from_environment()
        self.config, self.keys, self.started = config, keys, int(time.time())
        states = DeploymentStateCache(serve.get_replica_context().app_name)
        self.models = [
            ServedModel(model, config, handle, states)
            for model, handle in zip(config.models, handles.values(), strict=True)
        ]
        self.by_name = {name: model for model in self.models for name in model.config.names}
        self.is_draining = False
        self.responses: Counter[int] = Counter()
        self._uploads = AdmissionQueue("uploads", math.inf, config.max_queued_bytes)
        self._media, self._reports, self._replica = MediaLoader(config), Reports(), own_replica()
        self._jobs: set[RequestId] = set()
        self._numbers = itertools.count()
        self._reporting = asyncio.ensure_future(keep_reporting(self._report))

    def __serve_build_asgi_app__(self) -> FastAPI:
        from foveate.deploy.gateway.routes import web_app

        return web_app(self)

    async def take_report(self, sender: str, report: Report) -> list[RequestId]:
        """Returns those of the replica's jobs that came from here, and have ended here."""
        self._reports.add(sender, report)
        jobs = report.jobs if isinstance(report, EngineReport) else []
        return [job for job in jobs if job[0] == self._replica and job not in self._jobs]

    async def drain(self) -> int:
        """Refuses requests from now on. Returns how many are unfinished."""
        self.is_draining = True
        return self._uploads.requests + sum(model.queue.requests for model in self.models)

    def reports(self) -> dict[str, Report]:
        return self._reports.current() | {self._replica: self._report()}

    def find(self, name: str | None) -> ServedModel:
        if name is None and len(self.models) > 1:
            raise ApiError(400, f"Name a model: {', '.join(self.by_name)}.", "model")
        if name is not None and name not in self.by_name:
            raise unknown_model(name, list(self.by_name))
        return self.by_name[name] if name else self.models[0]

    async def accept(
        self, request: Request, kind: type[Parsed], method: str, held: contextlib.AsyncExitStack
    ) -> tuple[Parsed, str, AsyncIterator[Any]]:
        """The body, the model's name and a replica's replies. Closing `held` ends the request."""
        if self.is_draining:
            raise ApiError(503, "The server is shutting down: try again.", code="shutting_down")
        arrived = time.time()
        with self._uploads.place() as charge:
            body, size = await read_body(request, kind, self.config.max_request_bytes, charge)
        model = self.find(body.model)
        self._check(body)
        charge = held.enter_context(model.queue.place())
        charge(size)
        sources = await self._media.gather(body.image_urls, model.config.options, charge)
        prompts, subject = body.prompts(sources), next(iter(sources.values()), None)
        job = ReplicaRequest((self._replica, next(self._numbers)), prompts)
        if isinstance(body, Sampling):
            job = ReplicaRequest(
                job.id, prompts, body.sampling, body.stream, body.return_token_ids, arrived
            )
            subject = body.prompt_cache_key or subject
        self._jobs.add(job.id)
        held.callback(self._jobs.discard, job.id)
        replies = model.ask(method, job, affinity_key(subject) if subject else None)
        held.push_async_callback(replies.aclose)
        return body, body.model or model.name, replies

    def _check(self, body: Body) -> None:
        config = self.config
        if isinstance(body, Sampling) and body.answers > config.max_n:
            message = (
                f"The request asks for {body.answers} answers, and the limit is {config.max_n}"
            )
            raise ApiError(400, f"{message}: ask for fewer, or raise --max-n.", "n")
        brings_template = isinstance(body, Conversation) and body.chat_template is not None
        if brings_template and not config.trust_request_chat_template:
            cure = "leave it out, or start the server with --trust-request-chat-template"
            raise ApiError(400, f"A chat_template is a program: {cure}.", "chat_template")

    def _report(self) -> GatewayReport:
        queues = {model.name: model.queue for model in self.models}
        return GatewayReport(
            {name: (queue.requests, queue.bytes) for name, queue in queues.items()},
            {name: queue.rejections for name, queue in queues.items()},
            dict(self.responses),
        )
