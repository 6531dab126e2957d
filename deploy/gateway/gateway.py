"""The gateway's state and its request path: parse, check, admit, load images, call a replica."""

import asyncio
import contextlib
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request
from ray import serve
from ray.serve.handle import DeploymentHandle

from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.admission import AdmissionQueue
from foveate.deploy.gateway.auth import ApiKeys
from foveate.deploy.gateway.bodies import Parsed, read_body
from foveate.deploy.gateway.deployment_states import DeploymentStateCache
from foveate.deploy.gateway.media import MediaLoader
from foveate.deploy.gateway.replica_router import affinity_key
from foveate.deploy.gateway.served_model import ServedModel
from foveate.deploy.messages import GIL_SWITCH_SECONDS, ReplicaRequest, RequestId
from foveate.deploy.metrics.reports import (
    STALE_SECONDS,
    EngineReport,
    GatewayReport,
    Report,
    report_forever,
)
from foveate.deploy.protocol.errors import ApiError, unknown_model
from foveate.deploy.protocol.requests import Body, Conversation, Sampling, TokenizeRequest
from foveate.deploy.relay import DeltaReceiver, Deltas


class Gateway:
    """Runs no model. `routes.py` calls it, and `ingress.py` makes it a Serve deployment."""

    def __init__(
        self, config: ServerConfig, keys: ApiKeys, handles: Mapping[str, DeploymentHandle[Any]]
    ) -> None:
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        keys.add_from_environment()
        self.config = config
        self.keys = keys
        self.start_time = int(time.time())
        states = DeploymentStateCache()
        self.models = [
            ServedModel(model, config, handle, states)
            for model, handle in zip(config.models, handles.values(), strict=True)
        ]
        self.models_by_name = {
            name: model for model in self.models for name in model.config.all_names
        }
        self.is_draining = False
        self.http_responses: Counter[int] = Counter()  # by status
        self._uploads = AdmissionQueue("uploads", math.inf, config.max_queued_bytes)
        self._parser = ThreadPoolExecutor(1, "foveate-parser")  # more would only share the GIL
        self._media = MediaLoader(config)
        self._reports: dict[str, tuple[float, Report]] = {}  # expiry and report, by replica id
        self._replica_id: str = serve.get_replica_context().replica_id.unique_id
        self._unfinished: set[RequestId] = set()
        self._relayed = DeltaReceiver()
        self._request_numbers = itertools.count()
        self._report_task = asyncio.ensure_future(report_forever(self._make_report))

    async def submit(
        self, request: Request, kind: type[Parsed], method: str, scope: contextlib.AsyncExitStack
    ) -> tuple[Parsed, str, AsyncIterator[Any]]:
        """Returns the parsed body, the model's name, and the replies of the replica's `method`.

        Closing `scope` ends the request.
        """
        if self.is_draining:
            raise ApiError(503, "The server is shutting down: try again.", code="shutting_down")
        arrival_time = time.time()
        with self._uploads.admit() as charge:
            parsed, size = await read_body(
                request, kind, self.config.max_request_bytes, charge, self._parser
            )
        body = parsed.resolved
        model = self.find_model(body.model)
        self._check_limits(body)
        charge = scope.enter_context(model.queue.admit())
        charge(size)
        sources = await self._media.gather(body.media_urls, model.config.options, charge)
        message = ReplicaRequest(
            RequestId(self._replica_id, next(self._request_numbers)),
            body.prompts(sources),
            arrival_time=arrival_time,
            lora=None if body.model in model.config.names else body.model,
        )
        cache_key = next(iter(sources.values()), None)  # the first image
        if isinstance(body, Sampling):
            message.sampling = body.sampling
            message.stream = body.stream
            message.return_token_ids = body.return_token_ids
            cache_key = body.prompt_cache_key or cache_key
        if isinstance(body, TokenizeRequest):
            message.sampling = body.model_dump(include={"max_tokens"}, exclude_none=True)
            message.return_previews = body.return_previews
        message.affinity_key = affinity_key(cache_key) if cache_key else None
        self._unfinished.add(message.id)
        scope.callback(self._unfinished.discard, message.id)
        replies = model.call(method, message)
        if message.stream:
            replies = self._relayed.merged(message.id, replies)
        await scope.enter_async_context(contextlib.aclosing(replies))
        return parsed, body.model or model.name, replies

    def find_model(self, name: str | None) -> ServedModel:
        if name is None and len(self.models) > 1:
            raise ApiError(400, f"Name a model: {', '.join(self.models_by_name)}.", "model")
        if name is not None and name not in self.models_by_name:
            raise unknown_model(name, list(self.models_by_name))
        return self.models_by_name[name] if name else self.models[0]

    async def drain(self) -> int:
        """Refuses new requests from now on. Returns the number of unfinished requests."""
        self.is_draining = True
        return self._uploads.num_requests + sum(model.queue.num_requests for model in self.models)

    async def receive_report(self, replica_id: str, report: Report) -> list[RequestId]:
        """Returns the requests that this gateway has ended and the replica still runs."""
        self._reports[replica_id] = (time.monotonic() + STALE_SECONDS, report)
        return [
            request_id
            for request_id in (report.unfinished if isinstance(report, EngineReport) else [])
            if request_id.gateway == self._replica_id and request_id not in self._unfinished
        ]

    async def receive_deltas(self, deltas: Deltas) -> tuple[str, int]:
        """Returns this gateway's id, and its number of open streams."""
        return self._replica_id, self._relayed.receive(deltas)

    def reports(self) -> dict[str, Report]:
        """The latest report by replica id. Drops the replicas that have stopped reporting."""
        self._reports = {
            replica_id: (expiry, report)
            for replica_id, (expiry, report) in self._reports.items()
            if expiry > time.monotonic()
        }
        received = {replica_id: report for replica_id, (_, report) in self._reports.items()}
        return received | {self._replica_id: self._make_report()}

    def _check_limits(self, body: Body) -> None:
        if isinstance(body, Sampling) and body.answers > self.config.max_n:
            raise ApiError(
                400,
                f"The request asks for {body.answers} answers, and the limit is "
                f"{self.config.max_n}: ask for fewer, or raise --max-n.",
                "n",
            )
        has_template = isinstance(body, Conversation) and body.chat_template is not None
        if has_template and not self.config.trust_request_chat_template:
            raise ApiError(
                400,
                "A chat_template is a program: leave it out, or start the server with "
                "--trust-request-chat-template.",
                "chat_template",
            )

    def _make_report(self) -> GatewayReport:
        return GatewayReport(
            queued_requests={model.name: model.queue.num_requests for model in self.models},
            queued_bytes={model.name: model.queue.num_bytes for model in self.models},
            admission_rejections={model.name: model.queue.rejections for model in self.models},
            http_responses=dict(self.http_responses),
        )
