"""Errors in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError

from foveate.models.errors import suggestion

_RETRY_AFTER_SECONDS = 2
_LONGEST_MESSAGE = 2000  # some quote what the client sent
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status, self.param, self.code = status, param, code
        self.message = message.encode(errors="backslashreplace").decode()[:_LONGEST_MESSAGE]

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": self.message, "type": _TYPES.get(self.status, kind)}
        return {"error": fields | {"param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(_RETRY_AFTER_SECONDS)}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}


def first_error(error: ValidationError) -> tuple[str | None, str]:
    """Where it is, as `messages[0].content`, and a sentence that says so."""
    mistake = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in mistake["loc"])
    place = "".join(steps).lstrip(".") or None
    message = mistake["msg"].removeprefix("Value error, ").rstrip(".")
    return place, f"{place}: " * bool(place) + message + "." * (not message.endswith("?"))


def unknown_model(name: str, served: list[str]) -> ApiError:
    message = f"This server has no model {name[:200]!r}. {suggestion(name[:200], served)}"
    return ApiError(404, message, "model", "model_not_found")
