"""The tool fields of a chat request. `processors/tools.py` checks their contents."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from foveate.deploy.protocol.fields import Fields
from foveate.processors.tools import parse_offer


class ToolFields(Fields):
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    # OpenAI's older names for tools and tool_choice. The model does not see these.
    functions: list[dict[str, Any]] | None = None
    function_call: Any = None

    @field_validator("function_call")
    @classmethod
    def _reject_required_functions(cls, choice: Any) -> Any:
        if choice not in ("none", "auto"):
            raise ValueError("For functions and function_call, write tools and tool_choice.")
        return choice

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        parse_offer(self.tools, self.tool_choice, self.parallel_tool_calls)
        return self

    @property
    def ignores_functions(self) -> bool:
        return bool(self.functions) and self.function_call != "none"
