"""The tool fields of a chat request. Tools may be offered, but the model never calls one."""

from typing import Any

from pydantic import field_validator

from foveate.deploy.protocol.fields import Fields


class ToolOffer(Fields):
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    # OpenAI's older names for tools and tool_choice.
    functions: list[dict[str, Any]] | None = None
    function_call: Any = None

    @field_validator("tool_choice", "function_call")
    @classmethod
    def _reject_required_calls(cls, choice: Any) -> Any:
        allowed = choice.get("allowed_tools") if isinstance(choice, dict) else None
        mode = allowed.get("mode") if isinstance(allowed, dict) else choice
        if mode not in ("none", "auto"):
            raise ValueError(
                "Foveate does not support tool calls, so it cannot require one: send 'auto' or "
                "'none'. For an answer in JSON, use response_format."
            )
        return choice

    @property
    def ignores_tools(self) -> bool:
        """Whether the client allows a tool call, which it will not get."""
        offers = ((self.tools, self.tool_choice), (self.functions, self.function_call))
        return any(tools and choice != "none" for tools, choice in offers)
