"""A result from another process as plain data, with what went wrong or was logged there.

An exception itself could be of a class that only that process can import.
"""

import logging
import logging.handlers
import queue
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CallResult:
    value: Any = None
    error: str | None = None
    trace: str = ""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> "CallResult":
        """For a process that runs one such call at a time."""
        records: queue.Queue[logging.LogRecord] = queue.Queue()
        handler, own = logging.handlers.QueueHandler(records), logging.getLogger("foveate")
        own.addHandler(handler)
        value, error, trace = None, None, ""
        try:
            value = function(*arguments)
        except ModelError as caught:
            error = str(caught)
        except Exception as caught:
            error, trace = f"{type(caught).__name__}: {caught}", traceback.format_exc()
        finally:
            own.removeHandler(handler)
        return cls(value, error, trace, [record.getMessage() for record in records.queue])

    def unwrap(self, place: str, said: set[str]) -> Any:
        """`said` keeps many ranks from repeating one warning."""
        for warning in self.warnings:
            if warning not in said:
                said.add(warning)
                logger.warning("On %s: %s", place, warning)
        if self.error is None:
            return self.value
        error = ModelError(f"On {place}: {self.error}")
        if self.trace:
            error.add_note(self.trace)
        raise error
