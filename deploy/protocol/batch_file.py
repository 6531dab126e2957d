"""Turns a line of an OpenAI batch file into a row's request, and its output into a response."""

import json
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, cast

from pydantic import ValidationError

from foveate.cluster.data.inference import RowRequest, failed_request
from foveate.deploy.messages import OutputDelta, PromptUsage
from foveate.deploy.protocol.errors import first_error
from foveate.deploy.protocol.replies import ChatReply
from foveate.deploy.protocol.requests import ChatRequest
from foveate.processors.errors import RequestError
from foveate.processors.prompts import Chat
from foveate.workers.outputs import RequestOutput

if TYPE_CHECKING:
    from foveate.workers.engine.llm_engine import LLMEngine

_ROUTE = "/v1/chat/completions"


def parse_request(
    model: str, url: str | None, body: str, adapters: Collection[str] = ()
) -> RowRequest:
    """`model` is the job's. It answers whatever model the line names, unless that is an adapter."""
    if url and not url.endswith("/chat/completions"):
        return failed_request(RequestError(f"The row's url is {url!r:.80}: only {_ROUTE} works."))
    try:
        request = ChatRequest.model_validate(json.loads(body))
    except ValidationError as error:
        return failed_request(RequestError(first_error(error)[1]))
    except (ValueError, RecursionError):
        return failed_request(RequestError("The row's body must be a JSON object."))
    (chat,) = request.prompts({url: url for url in request.media_urls.all})
    options = request.model_copy(update={"messages": [], "stream": False})
    lora = request.model if request.model in adapters else None
    respond = partial(_respond, options, lora or model)
    return RowRequest(cast(Chat, chat), sampling=request.sampling, respond=respond, lora=lora)


def _respond(request: ChatRequest, model: str, output: RequestOutput, engine: "LLMEngine") -> str:
    usage = PromptUsage.of(output, request.return_token_ids)
    token_ids = {token for one in output.outputs for step in one.logprobs or () for token in step}
    delta = OutputDelta(output.outputs, {0: usage}, engine.token_bytes(token_ids))
    return json.dumps(ChatReply(request, model).whole(delta), ensure_ascii=False)
