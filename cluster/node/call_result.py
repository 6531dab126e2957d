"""The result of a call in another process, with its error and warnings as plain data.

An exception cannot be sent as it is, since only that process may be able to import its class.
"""

import logging.handlers
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class CallResult:
    value: Any = None
    error: str | None = None
    trace: str = ""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def capture(cls, function: Callable[..., Any], *arguments: Any) -> "CallResult":
        """Calls the function. Logs are captured process-wide, so make one call at a time."""
        handler = logging.handlers.BufferingHandler(capacity=sys.maxsize)
        logging.getLogger("foveate").addHandler(handler)
        try:
            result = cls(function(*arguments))
        except ModelError as error:
            result = cls(error=str(error))
        except Exception as error:
            result = cls(error=f"{type(error).__name__}: {error}", trace=traceback.format_exc())
        finally:
            logging.getLogger("foveate").removeHandler(handler)
        result.warnings = [handler.format(record) for record in handler.buffer]
        return result

    def unwrap(self, location: str, logged_warnings: set[str], locate_error: bool = True) -> Any:
        """Returns the value or raises the error. A warning from many ranks is logged once."""
        for warning in self.warnings:
            if warning not in logged_warnings:
                logged_warnings.add(warning)
                logger.warning("On %s: %s", location, warning)
        if self.error is None:
            return self.value
        error = ModelError(f"On {location}: {self.error}" if locate_error else self.error)
        if self.trace:
            error.add_note(self.trace)
        raise error
