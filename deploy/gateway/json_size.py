"""Counts a JSON body's values as it arrives. Parsing and validation cost time for each one."""

from foveate.deploy.protocol.errors import ApiError

_MAX_VALUES = 2**20  # prompts of token ids need this many
_MAX_OBJECTS = 2**16
_MAX_FIELDS = 2**16  # and as many strings besides their names


class JsonSizeCheck:
    """Counts punctuation outside strings. It does not check that the text is JSON."""

    def __init__(self) -> None:
        self._values = 0
        self._objects = 0
        self._fields = 0
        self._quotes = 0
        self._backslash = b""  # the last piece's, if it ended inside an escape sequence

    def feed(self, piece: bytes) -> None:
        """Raises if the body is over a limit so far."""
        text = self._backslash + piece
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        runs = text.split(b'"') if b'"' in text else [text]
        outside = b"".join(runs[self._quotes % 2 :: 2])
        self._quotes += len(runs) - 1
        self._values += outside.count(b",") + outside.count(b"[")
        self._objects += outside.count(b"{")
        self._fields += outside.count(b":")
        if max(self._fields, self._quotes // 2 - self._fields) > _MAX_FIELDS:
            raise ApiError(
                400,
                f"The body has over {_MAX_FIELDS:,} fields or strings: send fewer messages and "
                "parts.",
            )
        if self._values > _MAX_VALUES or self._objects > _MAX_OBJECTS:
            raise ApiError(
                413,
                f"The body has over {_MAX_VALUES:,} values, or over {_MAX_OBJECTS:,} objects: "
                "send less.",
            )
