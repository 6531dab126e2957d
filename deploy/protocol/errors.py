"""Error responses in OpenAI's format."""

from typing import Any

from pydantic import ValidationError

from foveate.models.errors import suggestion

_RETRY_AFTER_SECONDS = 2
_MAX_MESSAGE_LENGTH = 2000  # some messages quote the client's input
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status = status
        self.param = param
        self.code = code
        self.message = message.encode(errors="backslashreplace").decode()[:_MAX_MESSAGE_LENGTH]

    @property
    def body(self) -> dict[str, Any]:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": self.message,
                "type": _TYPES.get(self.status, default),
                "param": self.param,
                "code": self.code,
            }
        }

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(_RETRY_AFTER_SECONDS)}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}


def first_error(error: ValidationError) -> tuple[str | None, str]:
    """Returns the first error's path, such as `messages[0].content`, and its message."""
    first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    path = "".join(steps).lstrip(".") or None
    message = first["msg"].removeprefix("Value error, ").rstrip(".")
    sentence = message if message.endswith("?") else f"{message}."
    return path, f"{path}: {sentence}" if path else sentence


def unknown_model(name: str, served: list[str]) -> ApiError:
    message = f"This server has no model {name[:200]!r}. {suggestion(name[:200], served)}"
    return ApiError(404, message, "model", "model_not_found")
