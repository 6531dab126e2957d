"""API keys. Only their hashes are kept, so Ray never stores or logs a key."""

import hashlib
import hmac
import os
from collections.abc import Iterable

_VARIABLES = ("FOVEATE_API_KEY", "VLLM_API_KEY")


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = {_digest(key.encode()) for key in keys}
        self.add_from_environment()

    def add_from_environment(self) -> None:
        for name in _VARIABLES:
            if (key := os.environ.get(name)) is not None:
                if not key.strip():  # an empty secret must not turn authentication off
                    raise ValueError(f"{name} is set, but empty: give it a key, or unset it.")
                self._digests.add(_digest(key.strip().encode()))

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def is_authorized(self, authorization: str) -> bool:
        """Checks an Authorization header in constant time."""
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip().encode("latin-1"))
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return not self.required or (matches > 0 and scheme.lower() == "bearer")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
